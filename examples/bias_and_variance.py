"""Flexibility trades bias for variance: first where the truth is known, then on real data."""

import numpy as np

import betahat as bh


def wave(rows):
    return np.sin(2 * rows["x"])


grid = {"x": np.linspace(0, 3, 50)}
by_degree = bh.bias_variance(
    "y ~ poly(x, {degree})", grid, truth=wave, noise=0.5, degree=[1, 2, 3, 5, 8, 12]
)
by_k = bh.bias_variance("y ~ x", grid, "knn_regression", truth=wave, noise=0.5, k=[1, 3, 9, 25])
print(by_degree, by_k, sep="\n\n")
bh.plot.bias_variance(by_degree).savefig("bias-and-variance.png")

# Without the truth, held-out error shows the sum of the two.
cars = bh.flexibility("mpg ~ poly(horsepower, {degree})", "example:auto", degree=range(1, 9))
print(cars)
bh.plot.flexibility(cars).savefig("flexibility.png")
