"""Who defaults on a credit card: a straight line's failure, confounding, thresholds and ROC."""

import betahat as bh

cards = bh.example("default")

line = bh.ols("default ~ balance", cards)
print(f"A straight line gives {(line.predict(cards) < 0).mean():.0%} a negative probability.\n")

fit = bh.logit("default ~ balance + income + student", cards)
print(fit, fit.tidy(exponentiate=True), sep="\n\n")
bh.plot.fitted(fit, cards, "balance", by="student").savefig("default-curves.png")

# Students default more often, but less often than others with the same balance.
print(bh.confounding(fit, cards))

# Guessing "No" for everyone is 96.7% accurate, so accuracy says little here.
risk = fit.predict_proba(cards)[:, 1]
for threshold in (0.5, 0.2):
    table = bh.confusion(cards["default"], risk, threshold=threshold)
    print(
        f"At {threshold}: accuracy {table.accuracy:.1%}, defaulters found {table.sensitivity:.0%}"
    )

curve = bh.roc(cards["default"], risk)
print(curve)
print("If a missed default costs ten false alarms, cut at", curve.best_threshold(cost_fn=10))
bh.plot.thresholds(curve).savefig("default-thresholds.png")
