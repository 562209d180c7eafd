"""Ridge, lasso and elastic net: their options, losses, choice of penalty and records."""
