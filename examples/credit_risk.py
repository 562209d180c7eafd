"""Compare four classifiers, choose a threshold by cost, and hand the best one over."""

import betahat as bh

cards = bh.example("default")
cards[9000:].write_csv("new.csv")  # stands in for next month's file
compared = bh.compare("default ~ .", cards[:9000], ["logit", "lda", "qda", "knn"])
print(compared, f"AUC {compared.roc().auc:.3f}, 95% {compared.roc().auc_interval()}", sep="\n\n")
best = compared.refit(cards[:9000], cost_fn=10)  # a missed default costs ten false alarms
bh.save(best, "model.json")
bh.load("model.json").augment("new.csv").write_csv("scored.csv")
bh.report(best, cards[:9000], "report.html", test="new.csv")
