"""Moved to `betahat.models.folds.seeds`."""

from betahat.models.folds.seeds import *  # noqa: F403
