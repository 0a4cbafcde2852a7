"""Regression Monte Carlo from one start, with primal and dual bounds. See docs/methods.md."""
