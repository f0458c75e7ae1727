"""The parts of a solver, for writing your own: direction, line search and stopping rule.

`rbo.minimize` takes a `Solver` as `solver=` and a `Termination` as `termination=`.
"""

from jaxopt_rbo.descent.directions import (
    LBFGS,
    BarzilaiBorwein,
    Direction,
    HestenesStiefel,
    SteepestDescent,
)
from jaxopt_rbo.descent.line_search import Bracket, LineSearch, Trial, Wolfe
from jaxopt_rbo.descent.line_search_method import LineSearchMethod
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.presets import as_optax
from jaxopt_rbo.descent.solver import Solver
from jaxopt_rbo.descent.state import Evaluation, State, Task
from jaxopt_rbo.descent.termination import GradientNorm, Termination
from jaxopt_rbo.descent.verdict import Verdict

__all__ = [
    "LBFGS",
    "BarzilaiBorwein",
    "Bracket",
    "Direction",
    "Evaluation",
    "GradientNorm",
    "HestenesStiefel",
    "LineSearch",
    "LineSearchMethod",
    "Oracle",
    "Solver",
    "State",
    "SteepestDescent",
    "Task",
    "Termination",
    "Trial",
    "Verdict",
    "Wolfe",
    "as_optax",
]
