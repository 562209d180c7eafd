"""Moved to `betahat.models.folds.assign_folds`."""

from betahat.models.folds.assign_folds import *  # noqa: F403
