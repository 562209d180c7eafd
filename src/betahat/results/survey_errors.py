"""The degrees of freedom and the wording of errors that follow a survey's design."""

from dataclasses import replace

import numpy as np

from betahat.base.errors import counted, warn
from betahat.design import Roles
from betahat.results.linear_model import LinearModel
from betahat.vcov.strata import Strata
from betahat.vcov.wald import Wald

_NOTABLE_SHORTFALL = 0.1  # of standard errors


def survey_wald(model: LinearModel, wald: Wald, strata: Strata) -> tuple[Wald, list[str]]:
    """Give a design-based covariance svyglm's degrees of freedom, and warn if it is doubtful."""
    roles, alerts = model.design.roles, []
    n_columns = model.basis.rank
    if model.effects:  # of which clusters, as elsewhere, are charged only the constant
        n_columns += 1 if roles.cluster else model.effects.n_parameters
        shortfall = 1 - np.sqrt(max(1 - model.effects.n_parameters / model.nobs, 0.0))
        if not roles.cluster and shortfall > _NOTABLE_SHORTFALL:
            alerts += warn(
                "The fixed effects use up much of the rows' variation, so errors that take rows as "
                f"the sampling units are about {shortfall:.0%} too small. Name the units that were "
                "sampled, such as people or households, with cluster=.",
                kind="sampling_units",
            )
    if (df := strata.df + 1 - n_columns) <= 0:
        alerts += warn(
            f"The design has {counted(strata.df, 'degree')} of freedom (sampling units less "
            f"strata), and {counted(n_columns, 'coefficient')} leave none for tests or intervals. "
            "Use fewer terms, or a larger subpopulation.",
            kind="no_design_df",
        )
    df = max(df, 0.0)
    errors = f"survey design ({_units(roles, strata)}; {df:,.15g} df)"
    return replace(wald, df=df, errors=errors), alerts


def _units(roles: Roles, strata: Strata) -> str:
    """Count the sampling units, as in "28 of 31 clusters in 15 strata"."""
    used, drawn = strata.used.sum(), strata.drawn[strata.used > 0].sum()
    units = counted(drawn, "cluster" if roles.cluster else "row")
    if used < drawn:
        units = f"{used:,.15g} of {units}"
    if roles.strata:
        units += f" in {strata.n_used:,} {'strata' if strata.n_used > 1 else 'stratum'}"
    return units
