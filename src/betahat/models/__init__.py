"""One module or package for each model, and the registry that names them."""
