"""What models with a linear predictor share: families, links, Wald inference and influence."""
