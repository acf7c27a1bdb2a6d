"""Data as scikit-learn's users pass it. The values of X are left to the engine, which checks them in one pass."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from fastopt.checks import MAX_MAGNITUDE, as_numbers, checked_number, checked_vector, is_dask, total_weight
from fastopt.data.blocks import BlockMatrix
from fastopt.data.origin import Origin
from fastopt.data.predictions import blank_row
from fastopt.data.targets import checked_row_weights
from fastopt.jit import Floats, Integers
from fastopt.many import checked_labels, coded_labels
from fastopt.remote.recipes import is_remote
from fastopt.remote.vectors import looked_up, masses_of, per_row


def features(estimator: Any, X: Any, reset: bool) -> Any:
    """X as an array or a sparse matrix. Its width and column names are noted if `reset`, and otherwise compared."""
    if is_dask(X):
        raise TypeError(
            f"{type(estimator).__name__} would gather the Dask collection X in one process here; pass X.compute()"
        )
    matrix = X
    # SciPy's conversions trust a sparse matrix's indices, so one must reach the engine as it is.
    is_plain = sp.issparse(X) or type(X) is np.ndarray or np.ma.is_masked(X)
    if not (is_plain := is_plain and X.ndim == 2 and all(X.shape) and X.dtype.kind in "biuf"):
        matrix = check_array(
            X, accept_sparse=True, dtype=[np.float64, np.float32], ensure_all_finite=False, estimator=estimator
        )
    known = vars(estimator)
    # scikit-learn takes as long to look for names that an array cannot have as a small solve takes.
    if not is_plain or "feature_names_in_" in known or not (reset or known.get("n_features_in_") == X.shape[1]):
        validate_data(estimator, X, reset=reset, skip_check_array=True)
    elif reset:
        estimator.n_features_in_ = X.shape[1]
    if reset:
        estimator._index_base = Origin.of(X).index_base  # scikit-learn keeps the names
    if (base := known.get("_index_base")) is not None:
        Origin(base).check(X)
    return matrix


def on_blocks(estimator: Any, X: Any, y: Any, sample_weight: Any) -> tuple[Any, ...]:
    """For a fit on Dask: X's blocks, and the other two beside them."""
    is_one_number = sample_weight is not None and not is_dask(sample_weight) and not np.ndim(sample_weight)
    matrix, y, weights = BlockMatrix.of(X, y=y, sample_weight=None if is_one_number else sample_weight)
    validate_data(estimator, blank_row(X), skip_check_array=True)
    estimator._index_base = matrix.origin.index_base
    return matrix, y, matrix.ones() * sample_weight if is_one_number else weights


def _column(y: Any, n_rows: int, may_be_many: bool = False) -> Any:
    if y is None:
        raise ValueError("this estimator requires y to be passed, but the target y is None")
    if is_remote(y):
        if y.ndim == 2 and not may_be_many:
            column_or_1d(np.zeros((1, y.shape[1])), warn=True)
            return y[:, 0]
        return y
    if sp.issparse(y) or np.ma.is_masked(y) or is_dask(y):
        as_numbers(y, "y")  # refuses all three
    array = np.asarray(y)
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported: y must be real")
    if array.ndim != 1 and not (may_be_many and array.ndim == 2 and array.size):
        y = array = column_or_1d(array, warn=True)
    if len(array) != n_rows:
        raise ValueError(f"X and y have inconsistent numbers of samples: {n_rows} and {len(array)}")
    return y


def real_targets(y: Any, n_rows: int, may_be_many: bool = False) -> Floats:
    return per_row(_real, _column(y, n_rows, may_be_many))


def _real(y: Any) -> Floats:
    array = as_numbers(y, "y")
    return array if array.ndim == 1 else checked_vector(array, "y", array.shape).reshape(array.shape)


def row_weights(sample_weight: Any, n_rows: int) -> Floats | None:
    if sample_weight is None:
        return None
    given = per_row(as_numbers, sample_weight, "sample_weight")
    return checked_row_weights(given if given.ndim else np.full(n_rows, given), n_rows)


def total(weights: Floats | None, n_rows: int) -> float:
    return float(n_rows) if weights is None else total_weight(weights)


class Labels(NamedTuple):
    """A classifier's targets and weights. A row whose label is not among the classes has no weight."""

    classes: NDArray[Any]
    codes: Integers
    sample_weight: Floats | None
    class_weight: Floats | None

    @classmethod
    def of(cls, y: Any, n_rows: int, sample_weight: Any, class_weight: Any) -> "Labels":
        """The classes are the labels that have any weight."""
        weights = row_weights(sample_weight, n_rows)
        total(weights, n_rows)
        classes, codes = _coded(y, n_rows)
        factors = None if class_weight == "balanced" else _factors(class_weight, classes)
        if weights is not None or class_weight is not None:
            masses = masses_of(codes, weights, classes.size)
            if not (kept := masses * (1 if factors is None else factors) > 0).all():
                weights = looked_up(1.0 * kept, codes) * (1.0 if weights is None else weights)
                classes, codes = classes[kept], looked_up((np.cumsum(kept) - 1).clip(min=0), codes)
                masses, factors = masses[kept], None if factors is None else factors[kept]
            factors = masses.mean() / masses if class_weight == "balanced" else factors
        _check_count(classes, "y, on rows of positive weight,")
        return cls(classes, codes, weights, factors)

    @classmethod
    def among(cls, classes: Any, y: Any, n_rows: int, sample_weight: Any, class_weight: Any) -> "Labels":
        """For a chunk, which need not hold every one of these sorted classes."""
        if class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' needs all the rows, so partial_fit cannot take it; "
                "give a dict, as from sklearn.utils.compute_class_weight"
            )
        _check_count(classes, "classes")
        present, codes = _coded(y, n_rows)
        place_of = {label: k for k, label in enumerate(classes.tolist())}
        if unknown := [label for label in present.tolist() if label not in place_of]:
            raise ValueError(f"y has the label {unknown[0]!r}, which is not among classes={classes}")
        codes = np.array([place_of[label] for label in present.tolist()])[codes]
        return cls(classes, codes, row_weights(sample_weight, n_rows), _factors(class_weight, classes))

    @property
    def n_targets(self) -> int:
        """How many two-class problems there are, one against the rest."""
        return 1 if self.classes.size == 2 else self.classes.size

    def signs(self, k: int) -> Floats:
        return 2.0 * (self.codes == (1 if self.classes.size == 2 else k)) - 1

    def weights(self, k: int | None = None) -> Floats | None:
        """Sample times class weights. One class against the rest takes only its own class weight, as in LIBLINEAR."""
        if (factors := self.class_weight) is None:
            return self.sample_weight
        if k is not None and self.n_targets > 1:
            factors = np.where(np.arange(factors.size) == k, factors, factors > 0)
        return looked_up(factors, self.codes) * (1.0 if self.sample_weight is None else self.sample_weight)


def _coded(y: Any, n_rows: int) -> tuple[NDArray[Any], Integers]:
    try:
        classes, codes = coded_labels(per_row(checked_labels, _column(y, n_rows)))
    except TypeError as fault:
        raise TypeError(f"y must hold labels that can be sorted: {fault}") from None
    if odd := [label for label in classes.tolist() if isinstance(label, float) and not label.is_integer()]:
        raise ValueError(f"Unknown label type: y has the continuous value {odd[0]}, but a classifier needs labels")
    if classes.dtype == object and not isinstance(classes[0], str):
        classes = np.array(classes.tolist()) if np.isscalar(classes[0]) else classes  # metrics refuse boxed numbers
    return classes, codes


def _check_count(classes: NDArray[Any], name: str) -> None:
    if classes.size < 2:
        raise ValueError(f"{name} must hold at least 2 classes, but it has {classes.size} class: {classes}")


def _factors(class_weight: Any, classes: NDArray[Any]) -> Floats | None:
    if class_weight is None:
        return None
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be a dict, 'balanced' or None, but it is {class_weight!r}")
    labels = classes.tolist()
    # A fold may lack a label. But a stray key beside a label with no key is likely to be a misspelling.
    if (stray := class_weight.keys() - labels) and set(labels) - class_weight.keys():
        raise ValueError(f"class_weight has the key {stray.pop()!r}, which is not among the labels {labels}")
    return np.array([checked_number(class_weight.get(c, 1), f"class_weight[{c!r}]", 0, MAX_MAGNITUDE) for c in labels])
