"""The fields and warnings that models' fitting functions all make alike."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.errors import warn
from betahat.design import Rows
from betahat.solvers.basis import Basis
from betahat.vcov.wald import NO_RESIDUAL_DF


def fitted_to(
    rows: Rows, name: str, options: Mapping[str, Any], notes: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the fields of a `Model` of some rows. `options` and `notes` follow the rows' own."""
    return {
        "name": name,
        "design": rows.design,
        "census": rows.census,
        "options": {**rows.design.roles.options(), **options},
        "notes": (*rows.notes, *notes),
    }


def one_equation(basis: Basis, coef: Floats, centred: Floats) -> dict[str, Any]:
    """Return the fields of a `LinearModel` with finite estimates, which are zero if aliased."""
    coef = coef + 0.0  # which leaves no negative zero
    if basis.rank < basis.width:
        coef[basis.aliased] = np.nan
    return {"coef": coef, "centred": centred[None], "basis": basis}


def aliasing_alerts(rows: Rows, basis: Basis) -> list[str]:
    """Warn of any columns that have no estimate."""
    return warn(*basis.aliasing_notes(rows.design, rows.census.n_rows), kind="aliased")


def residual_alerts(df_residual: float, is_exact: bool, exact_note: str) -> list[str]:
    """Warn if the residuals cannot show their own spread."""
    return warn(NO_RESIDUAL_DF) if df_residual <= 0 else warn(exact_note) if is_exact else []
