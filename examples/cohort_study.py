"""A cohort: the risk of default among students and others, standardised to the same balances."""

import betahat as bh

cards = bh.example("default")
fit = bh.logit("default ~ student * balance + income", cards)
risks = bh.means(fit, cards, "student", average="observed")
print(risks, risks.pairs(control="No", scale="difference"), sep="\n\n")
exposed = cards.filter(student="Yes")
print(bh.marginal_effects(fit, exposed, scale="ratio").tidy().filter(term="student"))
risks.pairs(control="No", scale="ratio").tidy().write_csv("risk_ratio.csv", float_precision=3)
