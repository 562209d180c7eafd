"""What spares a linear model a refit for each fold, or for each subset of its terms."""
