"""Minimise a loss plus an elastic net penalty, for many penalties and training sets."""
