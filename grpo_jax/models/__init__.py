"""Networks, their weights and their chat formats."""
