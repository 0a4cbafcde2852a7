"""Stochastic optimal control: state an SDE and a tolerance, and get Q within it."""

from . import gallery, theory
from ._adaptive.level import Attempt
from ._family.family import Family
from ._family.solve import solve_family
from ._iteration import Bellman, TransitionBellman
from ._load import load
from ._network.block import Block
from ._network.deeponet_block import DeepONetBlock
from ._network.dense_block import DenseBlock
from ._network.dqn import DQN
from ._network.family import FamilyNetwork
from ._network.fourier_block import FourierBlock
from ._network.kernel_block import KernelBlock
from ._plan import Plan
from ._problem.errors import DomainError, Error, ProblemError, StorageError, ToleranceError
from ._problem.jumps import Event, Impulse, Jump, Push, Switching
from ._problem.problem import Problem
from ._problem.sets import Box, Discrete
from ._results.distribution import Distribution
from ._results.family_report import FamilyReport
from ._results.fbsde import FBSDE
from ._results.report import Layer, Report
from ._results.simulation import Simulation
from ._solution import Solution
from ._solve import solve
from ._solve_fixed import solve_fixed
from ._spaces.kinds import Chebyshev, Grid, MeshFree, Representation, SparseGrid, TensorTrain
from ._views.plots import Plots

__all__ = [
    "DQN",
    "FBSDE",
    "Attempt",
    "Bellman",
    "Block",
    "Box",
    "Chebyshev",
    "DeepONetBlock",
    "DenseBlock",
    "Discrete",
    "Distribution",
    "DomainError",
    "Error",
    "Event",
    "Family",
    "FamilyNetwork",
    "FamilyReport",
    "FourierBlock",
    "Grid",
    "Impulse",
    "Jump",
    "KernelBlock",
    "Layer",
    "MeshFree",
    "Plan",
    "Plots",
    "Problem",
    "ProblemError",
    "Push",
    "Report",
    "Representation",
    "Simulation",
    "Solution",
    "SparseGrid",
    "StorageError",
    "Switching",
    "TensorTrain",
    "ToleranceError",
    "TransitionBellman",
    "gallery",
    "load",
    "solve",
    "solve_family",
    "solve_fixed",
    "theory",
]
