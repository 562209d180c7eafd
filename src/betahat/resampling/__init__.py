"""Split rows into folds, for cross-validation and for models that tune themselves."""
