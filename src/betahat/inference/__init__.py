"""Tests, intervals and checks that take a fit."""
