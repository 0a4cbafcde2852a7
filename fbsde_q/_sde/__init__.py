"""The SDE under piecewise-constant control: its flows, its quadrature and its sample paths."""
