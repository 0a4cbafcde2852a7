"""The solvers. Each is an `AbstractSolver`, which the one adaptive loop of `solve` drives."""
