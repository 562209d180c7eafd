"""Finding files, and reading those that store their columns' types."""
