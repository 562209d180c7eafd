"""The `betahat` command: arguments in, text out."""

from betahat.cli.process import main, run

__all__ = ["main", "run"]
