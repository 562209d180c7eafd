"""A difference in differences: a policy reaches 20 of 50 states in 2016, and raises y by 2."""

import maketables
import numpy as np

import betahat as bh

firm, year = np.divmod(np.arange(5000), 10)
d = {"firm": firm, "state": firm % 50, "year": 2011 + year, "policy": (firm % 50 < 20) * (year > 4)}
d["y"] = 2 * d["policy"] + firm % 7 + year / 2 + np.random.default_rng(0).normal(0, 3, 5000)
fits = [bh.ols(f"y ~ policy | {by}", d, cluster="state") for by in ("firm", "firm + year")]
print(maketables.ETable(fits).make("tex"))
