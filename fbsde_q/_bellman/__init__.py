"""The semi-Lagrangian Bellman operator, the decision, the backward sweep and policy iteration."""
