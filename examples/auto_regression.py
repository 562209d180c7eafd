"""Fuel economy: from a first fit, through its faults, to a model that passes its checks."""

import numpy as np

import betahat as bh

auto = bh.example("auto")

line = bh.ols("mpg ~ horsepower", auto)
print(line, bh.check(line, auto), sep="\n\n")
bh.plot.diagnostics(line, auto).savefig("auto-line-diagnostics.png")

# The check finds curvature and a spread that grows with the fit. A curve mends the first.
curve = bh.ols("mpg ~ poly(horsepower, 2)", auto)
print(bh.anova(line, curve))
bh.plot.fitted(curve, auto).savefig("auto-curve.png")

# Logarithms mend the second, and weight and year explain much of what is left.
fuller = bh.ols("log(mpg) ~ log(horsepower) + log(weight) + ns(year, 4)", auto, vcov="HC3")
print(fuller, bh.vif(fuller), bh.check(fuller, auto), sep="\n\n")
print(fuller.augment(auto).sort("cooks_d", descending=True).select("name", "cooks_d").head(3))

car = {"horsepower": [100], "weight": [2800], "year": [80]}
print("mpg, with its 95% prediction interval:", np.exp(fuller.predict_interval(car).row(0)))
