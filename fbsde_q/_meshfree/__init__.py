"""No nodes: regression on sample paths from one start, and simulated bounds on its value."""
