"""Finding files, and reading typed files and streams a batch at a time."""
