"""Consumer credit: from a file of loans to scoring in a database, and a check of new applicants."""

from pathlib import Path

import betahat as bh

folder = Path(__file__).parent / "data"
loans = bh.source(folder / "loans.csv", missing=["", "-999"])
train, test = bh.split(loans, test=0.2, time="issued")
formula = "status ~ log(income) + term + purpose + ns(utilisation, 3) + inquiries"
fit = bh.logit(formula, train, positive="default", impute=True, lump=50)
print(bh.evaluate(fit, test))
bh.save(fit.recalibrate(test, slope=False), "model.json")

model = bh.load("model.json")
print(model.to_sql("applications", dialect="postgres", keep="id"))
print(bh.drift(model, folder / "applications.csv"))  # its incomes are by the month
