"""Logistic and multinomial regression: their likelihood, its solvers, and separation."""
