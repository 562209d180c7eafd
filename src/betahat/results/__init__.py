"""What fitted models share: their records, the fits that users see, predictions and tests."""
