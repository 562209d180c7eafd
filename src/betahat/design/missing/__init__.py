"""Missing values: dropping incomplete rows, or imputing."""
