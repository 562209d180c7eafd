"""What ridge, lasso and elastic net share: their columns, losses, tuning and records."""
