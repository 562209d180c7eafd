"""A survey: prevalence ratios of high cholesterol among US adults, with the design's errors."""

from pathlib import Path

import betahat as bh

# where= keeps the whole sample's design, which filtering the rows first would lose.
adults = bh.source(Path(__file__).parent / "data" / "nhanes.csv", where='age != "0-19"')
design = {"sampling_weights": "weight", "strata": "stratum", "cluster": "psu"}
crude = bh.poisson("high_cholesterol ~ sex", adults, **design)
adjusted = bh.poisson("high_cholesterol ~ sex + age + race", adults, **design)
print(bh.table({"Crude": crude, "Adjusted": adjusted}, exponentiate=True))
print(bh.means(adjusted, adults, "sex", average="observed"))  # standardised prevalences
