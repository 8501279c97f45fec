"""Task suites. Each module or folder has its data, tools and scoring, and a `build(config)`."""
