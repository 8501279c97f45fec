"""Task suites: questions, their verifiers and their demonstrations."""
