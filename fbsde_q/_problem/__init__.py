"""The problem as the user states it, and the checked and traced form that the solvers use."""
