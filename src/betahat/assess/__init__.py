"""Judge fits on rows they have not seen, and choose among models."""
