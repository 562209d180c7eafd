"""Lets `python -m betahat` stand in for the `betahat` command."""

from betahat.cli import main

if __name__ == "__main__":
    main()
