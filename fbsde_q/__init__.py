"""Stochastic optimal control: state an SDE and a tolerance, and get Q within it."""

from . import gallery, theory
from ._bellman.plan import Plan
from ._iteration import Bellman
from ._network.deeponet_block import DeepONetBlock
from ._network.dense_block import DenseBlock
from ._network.dqn import DQN
from ._network.fourier_block import FourierBlock
from ._network.kernel_block import KernelBlock
from ._problem.errors import DomainError, Error, ProblemError, StorageError, ToleranceError
from ._problem.problem import Problem
from ._problem.spaces import Box, Discrete
from ._representations.kinds import Chebyshev, Grid, MeshFree, SparseGrid
from ._solution.fbsde import FBSDE
from ._solution.report import Report
from ._solution.simulation import Simulation
from ._solution.solution import Solution, load
from ._solver import solve, solve_fixed

__all__ = [
    "DQN",
    "FBSDE",
    "Bellman",
    "Box",
    "Chebyshev",
    "DeepONetBlock",
    "DenseBlock",
    "Discrete",
    "DomainError",
    "Error",
    "FourierBlock",
    "Grid",
    "KernelBlock",
    "MeshFree",
    "Plan",
    "Problem",
    "ProblemError",
    "Report",
    "Simulation",
    "Solution",
    "SparseGrid",
    "StorageError",
    "ToleranceError",
    "gallery",
    "load",
    "solve",
    "solve_fixed",
    "theory",
]
