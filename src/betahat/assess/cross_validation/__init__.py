"""Cross-validation: assigning folds, predicting each from the others, and measuring the errors."""
