"""What spares a linear model a refit for each fold, submodel or point of a profile."""
