"""Fitted linear models in files: a ZIP of one JSON header and NumPy arrays, with no pickle. See docs/files.md."""

import dataclasses
import functools
import io
import json
import math
import zipfile
import zlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import fastopt
from fastopt.checks import check_type, checked_count, is_dask
from fastopt.cross_validation import CrossValidation
from fastopt.data.origin import Origin, guessed_base
from fastopt.data.predictions import mapped
from fastopt.data.validation import canonical_rows
from fastopt.files.atomic import FilePath, checked_path, replacing
from fastopt.files.dataset import only_columns
from fastopt.files.json_text import to_json
from fastopt.jit import Floats, Integers
from fastopt.losses import LOSSES, loss_name
from fastopt.many import ManyResults
from fastopt.result import History, Result
from fastopt.status import Status

HEADER = "fastopt-model.json"
VERSION = 1
_DAMAGE = zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError, LookupError, TypeError, ValueError


def _widened(coef: Floats, columns: Integers, n_features: int) -> Floats:
    whole = np.zeros((n_features, *coef.shape[1:]))
    whole[columns] = coef
    return whole


class _Widened(Result):
    """A fit to some of the columns. A hashed width may not fit in memory, so `coef` is made only if it is read."""

    @classmethod
    def of(cls, narrow: Result, columns: Integers, n_features: int) -> Result:
        result, fields = object.__new__(cls), vars(narrow).copy()
        narrow_coef = fields.pop("coef")
        vars(result).update(fields, _narrow=(narrow_coef, columns, n_features))
        return result

    @functools.cached_property
    def coef(self) -> Floats:
        return _widened(*vars(self)["_narrow"])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A fit, with what it takes to read new data as the training data was read."""

    fit: Result | ManyResults
    n_features: int
    index_base: int | None = None
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)
    columns: Integers | None = None  # those that the fit has coefficients for, if not all

    def __repr__(self) -> str:
        return f"<Model: {loss_name(self.results[0].loss)} loss, {self.n_features:,} columns, {self.fit!r}>"

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier pickles have the fit under the name `result`."""
        vars(self).update({"fit" if name == "result" else name: value for name, value in state.items()})

    @property
    def result(self) -> Result | ManyResults:
        """The fit, with a coefficient for every column."""
        if self.columns is None:
            return self.fit
        whole = tuple(_Widened.of(one, self.columns, self.n_features) for one in self.results)
        return dataclasses.replace(self.fit, results=whole) if isinstance(self.fit, ManyResults) else whole[0]

    @property
    def results(self) -> tuple[Result, ...]:
        return self.fit.results if isinstance(self.fit, ManyResults) else (self.fit,)

    @property
    def coef(self) -> Floats:
        return self.fit.coef if self.columns is None else _widened(self.fit.coef, self.columns, self.n_features)

    @property
    def intercept(self) -> Any:
        return self.fit.intercept

    @property
    def classes(self) -> NDArray[Any] | None:
        return self.fit.classes

    def predict_scores(self, X: Any, offset: ArrayLike | None = None) -> Floats:
        return self.fit.predict_scores(self.fitted_columns(X), offset)

    def predict(self, X: Any, offset: ArrayLike | None = None) -> NDArray[Any]:
        return self.fit.predict(self.fitted_columns(X), offset)

    def predict_proba(self, X: Any, offset: ArrayLike | None = None) -> Floats:
        return self.fit.predict_proba(self.fitted_columns(X), offset)

    def fitted_columns(self, X: Any) -> Any:
        Origin(self.index_base).check(X)
        if self.index_base is None and guessed_base(X):  # with no base to go by, only an index 0 proves one
            raise ValueError(
                "the data's index base was guessed to be 1, but the model was saved without one, so its columns may be "
                "shifted; read or convert it with the training data's (index_base, or --index-base)"
            )
        if self.columns is None:
            return X
        if is_dask(X):
            return mapped(functools.partial(_narrowed, self.n_features, self.columns), X)
        return _narrowed(self.n_features, self.columns, X)


def _narrowed(n_features: int, columns: Integers, X: Any) -> Any:
    if (rows := canonical_rows(X)).shape[1] != n_features:
        raise ValueError(f"X must have the model's {n_features} columns, but it has {rows.shape[1]}")
    return only_columns(rows, columns)


def save_model(
    path: FilePath,
    model: Result | ManyResults | CrossValidation | Model,
    *,
    classes: ArrayLike | None = None,
    index_base: int | None = None,
    notes: dict[str, Any] | None = None,
) -> None:
    """Write a model to one file, which takes the place of any earlier one only once it is whole.

    Args:
        path: Any name.
        model: What `solve`, `solve_many`, `cross_validate` or `load_model` returned.
        classes: The labels to predict, in place of `model.classes` and in their order.
        index_base: That of the LIBSVM file that it was trained on, if the model does not know it.
        notes: Anything that JSON can hold, to keep with it.
    """
    path = checked_path(path)
    check_type(model, "model", Result, ManyResults, CrossValidation, Model)
    model = model.result if isinstance(model, CrossValidation) else model
    if not isinstance(model, Model):
        model = Model(model, model.n_features, model.index_base)
    if type(loss := model.results[0].loss) not in LOSSES.values():
        raise TypeError("only a linear model with one of fastopt's losses can be saved; pickle any other result")
    labels = model.classes if classes is None else np.asarray(classes)
    if labels is not None and (model.classes is None or labels.shape != model.classes.shape):
        count = 0 if model.classes is None else model.classes.size
        raise ValueError(f"classes must have the model's {count} labels, but its shape is {labels.shape}")
    header = {
        "version": VERSION,
        "written_by": f"fastopt {fastopt.__version__}",
        "loss": {"name": loss_name(loss), "parameters": loss._asdict()},
        "n_features": model.n_features,
        "index_base": model.index_base if index_base is None else checked_count(index_base, "index_base", 0, 1),
        "names": model.results[0].origin.names,
        "many": isinstance(model.fit, ManyResults),
        "classes": _encoded(labels),
        "fits": [_summary(result) for result in model.results],
        "notes": model.notes | (notes or {}),
    }
    arrays = {"coef": model.fit.coef, "intercept": np.asarray(model.intercept, np.float64), "columns": model.columns}
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(HEADER), to_json(header, indent=1))
        for name, array in arrays.items():
            if array is not None:
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)


def _summary(result: Result) -> dict[str, Any]:
    ending = {name: getattr(result, name) for name in ("solver", "status", "objective", "gap")}
    costs = {name: getattr(result.history, name)[-1] for name in ("epochs", "passes", "seconds")}
    return ending | costs | {"classes": _encoded(result.classes)}


def _encoded(labels: NDArray[Any] | None) -> dict[str, Any] | None:
    if labels is None:
        return None
    kind = labels.dtype.kind
    plain = labels.astype(np.int64) if kind in "mM" else np.char.decode(labels, "latin-1") if kind == "S" else labels
    values = [label.item() if isinstance(label, np.generic) else label for label in plain.tolist()]
    for label in values:
        if not (math.isfinite(label) if isinstance(label, float) else isinstance(label, str | int)):
            raise TypeError(f"the label {label!r} cannot be saved; pass classes= as strings, numbers or datetime64")
    return {"dtype": "O" if kind == "T" else labels.dtype.str, "values": values}


def _decoded(entry: dict[str, Any] | None) -> NDArray[Any] | None:
    if entry is None:
        return None
    dtype = np.dtype(entry["dtype"])
    return np.array([label.encode("latin-1") if dtype.kind == "S" else label for label in entry["values"]], dtype)


def load_model(path: FilePath) -> Model:
    """Read what `save_model` or `fastopt fit` wrote, in this release or any earlier one. No code in the file is run."""
    with checked_path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                header = json.loads(archive.read(HEADER))
                if header["version"] <= VERSION:
                    return _model_of(header, archive)
        except _DAMAGE as fault:
            raise ValueError(f"{path} is not a fastopt model, or is damaged ({fault})") from None
    raise ValueError(f"{path} is a model of version {header['version']}, from a newer fastopt; upgrade to read it")


def _model_of(header: dict[str, Any], archive: zipfile.ZipFile) -> Model:
    def array(name: str) -> NDArray[Any]:
        return np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)  # read whole, to check its CRC

    coef, intercept, classes, many = array("coef"), array("intercept"), _decoded(header["classes"]), header["many"]
    columns = array("columns") if len(coef) != header["n_features"] or "columns.npy" in archive.namelist() else None
    if coef.shape[1:] != intercept.shape or (columns is not None and columns.shape != coef.shape[:1]):
        raise ValueError("its arrays differ in shape")
    if (name := header["loss"]["name"]) not in LOSSES:
        raise ValueError(f"this release has no {name} loss; a newer one may")
    loss, results = LOSSES[name](**header["loss"]["parameters"]), []
    origin = Origin(header["index_base"], tuple(header.get("names", ())))
    parts = zip(coef.T, intercept, strict=True) if many else [(coef, intercept if intercept.ndim else float(intercept))]
    for (w, b), fit in zip(parts, header["fits"], strict=True):
        fit |= {name: math.inf for name in ("objective", "gap") if fit[name] is None}
        history = History(*(np.array([fit.get(name, math.nan)], np.float64) for name in History._fields))
        results.append(Result(
            coef=w, intercept=b, objective=fit["objective"], gap=fit["gap"], status=Status(fit["status"]),
            solver=fit["solver"], history=history, loss=loss, classes=_decoded(fit["classes"]) if many else classes,
            origin=origin,
        ))  # fmt: skip
    whole = ManyResults(tuple(results), classes) if many else results[0]
    return Model(whole, header["n_features"], header["index_base"], header["notes"], columns)
