"""One model fitted to each group of rows, as `by=` asks."""
