"""Race solvers on one problem."""

from fastopt.comparison.race import compare
from fastopt.comparison.report import Comparison

__all__ = ["Comparison", "compare"]
