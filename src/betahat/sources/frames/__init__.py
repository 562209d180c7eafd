"""Tables in memory, and streams of Arrow batches, as columns."""
