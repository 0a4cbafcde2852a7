"""From the error budget of a grid to the next scheme: nodes, actions, sub-steps and quadrature."""
