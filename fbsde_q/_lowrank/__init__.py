"""Value iteration on tensor trains: cross approximation, the Bellman step, and its residual."""
