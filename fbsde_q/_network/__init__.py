"""The residual DQN of equation 5, its block and its training."""
