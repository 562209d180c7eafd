"""Analysis of variance and of deviance: tests of terms, and of nested fits."""
