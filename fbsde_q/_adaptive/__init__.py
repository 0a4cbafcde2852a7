"""The loop of solving, estimating and refining, and the interface by which it drives a scheme."""
