"""The semi-Lagrangian Bellman operator, the decision, the backward sweep and policy iteration.

`SplitStep` gives the order of the splitting, which `_semilagrangian` shares for a grid `solve`. The
step here works on arrays in the shape of their space, for `solve_fixed`, for bases and under JAX
transformations.
"""
