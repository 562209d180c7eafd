"""Refuse a variance of which the fixed columns leave nothing to estimate."""

from collections.abc import Callable

import numpy as np

from betahat.base import tolerances
from betahat.base.errors import DataError
from betahat.design import Encoding
from betahat.solvers.reml import search
from betahat.solvers.reml.parameters import Parameters
from betahat.solvers.reml.products import Products
from betahat.solvers.reml.system import System


def require_unspanned(
    design: Encoding, products: Callable[[], Products], parameters: Parameters
) -> None:
    """Refuse random effects that the fixed columns span: REML is flat in their variance.

    The `products`, under any weights, are asked for only if a factor has so few levels.
    """
    if all(len(term.grouping) > parameters.n_fixed for term in design.random):
        return
    system = System.of(products(), parameters, parameters.start)
    with_fixed, without = system.projected(True), system.projected(False)
    for term, place in zip(design.random, parameters.terms, strict=True):
        left, whole = (
            own[place.factor][place.effects, place.effects].sum(axis=2)
            for own in (with_fixed, without)
        )
        values, axes = search.scaled_axes(whole)
        is_seen = values > tolerances.REML_FLAT
        axes = axes[:, is_seen] / np.sqrt(values[is_seen])
        if (np.linalg.eigvalsh(axes.T @ left @ axes) < tolerances.REML_FLAT).any():
            raise DataError(
                f"The fixed terms already give each level of {term.grouping.name!r} its own "
                "intercept or slope, which leaves no variance among them to estimate. It needs "
                "more levels than there are coefficients that differ only between levels. Drop "
                "the random term, or some fixed ones."
            )
