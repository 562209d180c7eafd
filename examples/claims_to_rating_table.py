"""Motor insurance: from a file of policies and their claims to a table of relativities."""

from pathlib import Path

import betahat as bh

train, test = bh.split(Path(__file__).parent / "data" / "claims.csv", test=0.25)
formula = "claims ~ ns(age, 3) + area + log(car_value) + fuel + offset(log(years))"
fit = bh.poisson(formula, train, impute=True, lump=50)
print(bh.evaluate(fit, test))
print(fit.reasons(test, top=2).head())
fit.rating_table().write_csv("rating_table.csv", float_precision=3)
print(Path("rating_table.csv").read_text(encoding="utf-8"))
