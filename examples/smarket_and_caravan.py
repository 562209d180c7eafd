"""The classification lab of An Introduction to Statistical Learning."""

import polars as pl

import betahat as bh

market = bh.example("smarket")
past, future = market.filter(pl.col("Year") < 2005), market.filter(pl.col("Year") == 2005)
models = ["logit", "lda", "qda", "naive_bayes", bh.spec("knn", k=3, standardize=False)]
for model in models:
    fit = bh.fit("Direction ~ Lag1 + Lag2", past, model)
    print(f"{model}: right on {bh.evaluate(fit, future).confusion.accuracy:.1%} of 2005's days")

# Few customers buy, so what matters is how many of those singled out do.
caravan = bh.example("caravan")
test, train = caravan[:1000], caravan[1000:]
print(f"\n{(test['Purchase'] == 'Yes').mean():.1%} of all customers buy.")
for k in (1, 3, 5):
    table = bh.evaluate(bh.knn("Purchase ~ .", train, k=k), test).confusion
    print(f"knn, k={k}: {table.tp} of the {table.tp + table.fp} singled out")

# This fit warns: 103 training rows are separated, so 13 terms have no finite estimate.
table = bh.evaluate(bh.logit("Purchase ~ .", train), test, threshold=0.25).confusion
print(f"logit above 0.25: {table.tp} of the {table.tp + table.fp} singled out")
