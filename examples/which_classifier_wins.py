"""No classifier is best everywhere: four of them against the Bayes error in four worlds."""

import matplotlib.pyplot as plt

import betahat as bh

models = ["logit", "lda", "qda", bh.spec("knn", k=9)]
scenarios = ["shared", "heavy_tails", "separate", "moons"]
figure, grid = plt.subplots(4, 4, figsize=(14, 13), layout="constrained")

for scenario, axes in zip(scenarios, grid, strict=True):
    world = bh.simulate(scenario, n=200)
    fresh = world.sample(20_000)
    print(f"\n{scenario}: the least possible error is {world.bayes_error:.1%}")
    for model, ax in zip(models, axes, strict=True):
        fit = bh.fit(world.formula, world.data, model)
        print(f"  {model}: {bh.evaluate(fit, fresh).confusion.error_rate:.1%}")
        bh.plot.regions(fit, world, ax=ax)
figure.savefig("which-classifier-wins.png", dpi=70)
