"""Standard errors that allow for unequal variances, clusters or serial correlation."""
