"""Write a fit as one SELECT: `query` holds its steps, and each other module a stage of scoring."""
