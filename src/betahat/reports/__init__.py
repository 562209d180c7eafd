"""One self-contained page about a fit, an evaluation or a comparison."""
