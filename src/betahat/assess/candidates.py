"""Put several candidates through one study, so that their errors can be set side by side."""

from collections.abc import Mapping
from functools import reduce

import numpy as np

from betahat.assess.held_out import Result, Trial, run
from betahat.assess.rounds import unscored_rows
from betahat.assess.study import Candidate, Study
from betahat.errors import BetahatError
from betahat.models import registry
from betahat.sources import track


def run_alike(
    study: Study, candidates: Mapping[str, Candidate]
) -> tuple[dict[str, tuple[Candidate, Result]], dict[str, str]]:
    """Try each candidate; if they could score different rows, again on those that all could."""
    found, failures = {}, {}
    for name, candidate in track(candidates.items(), len(candidates), "Trying models"):
        try:
            registry.spec(candidate.spec)  # refuses an option that this model lacks
            result = run(Trial(study, candidate))
        except BetahatError as error:
            failures[name] = str(error)
            continue
        if result.rounds[0][0].pooled.n_unscored > study.design.census.nobs / 2:
            failures[name] = f"It predicts too few rows to compare. {result.alerts[-1]}"
        else:
            found[name] = candidate, result
    lost = {name: list(map(unscored_rows, result.rounds[0])) for name, (_, result) in found.items()}
    skip = [reduce(np.union1d, rows) for rows in zip(*lost.values(), strict=True)]
    for name, (candidate, _) in found.items():
        if list(map(len, lost[name])) != list(map(len, skip)):
            found[name] = candidate, run(Trial(study, candidate, skip=skip))
    return found, failures
