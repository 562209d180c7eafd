"""An event study: homicide before and after 13 states widened the right to self-defence."""

from pathlib import Path

import polars as pl

import betahat as bh

states = pl.read_csv(Path(__file__).parent / "data" / "castle.csv")
# One cohort against states with no such law, so that no treated state serves as a control.
states = states.filter(pl.col("adopted").is_in([0, 2007]))
states = states.with_columns(law=pl.col("adopted").sign(), after=(pl.col("year") >= 2007).cast(int))
pooled = bh.ols("log(homicide) ~ law:after | state + year", states, cluster="state")
# The reference is two years before, in case a law took effect during 2006.
study = bh.ols("log(homicide) ~ law:C(year, ref=2005) | state + year", states, cluster="state")
print(bh.table({"Pooled": pooled, "By year": study}))
bh.plot.event_study(study, "law:year").savefig("event_study.png")
