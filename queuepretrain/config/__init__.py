"""One typed schema for YAML, the command line and Python. Never imports torch."""
