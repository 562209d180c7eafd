"""What a year of schooling adds to wages, with growing up near a college as the instrument."""

from pathlib import Path

import betahat as bh

men = Path(__file__).parent / "data" / "schooling.csv"
controls = "log(wage) ~ exper + I(exper^2) + black + smsa + south + smsa66"
plain = bh.ols(f"{controls} + educ | region", men, vcov="HC1")
near = bh.iv(f"{controls} | region | educ ~ nearc4", men, vcov="HC1")
print(near)
# A two-year college adds little, so the pair is weak, and the interval is Anderson and Rubin's.
both = bh.iv(f"{controls} | region | educ ~ nearc4 + nearc2", men, vcov="HC1")
print(bh.table({"Least squares": plain, "Four-year": near, "Two- and four-year": both}))
