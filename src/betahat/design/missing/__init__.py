"""Missing values: which rows they leave out, and how `impute` fills them."""
