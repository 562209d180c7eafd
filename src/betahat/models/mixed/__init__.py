"""Mixed models, and what they share with additive ones."""
