from ._solver import solve
from ._problem.problem import Problem
from ._problem.spaces import Box, Discrete
from . import gallery
from ._solution.solution import Solution
