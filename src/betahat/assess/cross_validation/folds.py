"""Moved to `betahat.models.folds.splitting`."""

from betahat.models.folds.splitting import *  # noqa: F403
