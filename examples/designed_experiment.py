"""A two-way layout with a covariate: which shelf sells most, at home and abroad?"""

import betahat as bh

seats = bh.example("carseats")
fit = bh.ols("Sales ~ ShelveLoc * US + Price", seats)
print(bh.anova(fit, kind="III"))
shelves = bh.means(fit, seats, "ShelveLoc", by="US")
print(shelves, shelves.pairs(), sep="\n\n")
bh.plot.means(shelves).savefig("shelves.png")
shelves.pairs().tidy().write_csv("shelves.csv", float_precision=3)
