"""One module for each model, and what their fits share."""
