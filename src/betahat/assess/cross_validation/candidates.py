"""Cross-validate several models on the same rows and folds, recording those that fail."""

from collections.abc import Mapping

from betahat.assess.cross_validation.out_of_fold import CvResult, CvTask, run
from betahat.assess.cross_validation.setup import Candidate, CvSetup
from betahat.base.errors import BetahatError
from betahat.models import registry
from betahat.sources import track


def run_candidates(
    setup: CvSetup, candidates: Mapping[str, Candidate]
) -> tuple[dict[str, tuple[Candidate, CvResult]], dict[str, str]]:
    """Cross-validate each candidate. Return the results, and the reason for each failure."""
    found, failures = {}, {}
    for name, candidate in track(candidates.items(), len(candidates), "Trying models"):
        try:
            registry.spec(candidate.spec)  # refuses an option that this model lacks
            found[name] = candidate, run(CvTask(setup, candidate))
        except BetahatError as error:
            failures[name] = str(error)
    return found, failures
