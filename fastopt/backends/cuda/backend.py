"""The back end, whose vectors stay on the GPU."""

import copy
import functools
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from fastopt.backends import per_row
from fastopt.backends.base import Backend, Hessian
from fastopt.backends.cpu import CpuBackend
from fastopt.backends.cuda.arguments import View
from fastopt.backends.cuda.device import Device
from fastopt.backends.cuda.matrix import DeviceMatrix
from fastopt.backends.cuda.vector import Vector
from fastopt.backends.per_row import Samples, couple
from fastopt.data.matrix import Matrix
from fastopt.data.rows import Mapping, Squares
from fastopt.data.scaling import spreads_of
from fastopt.jit import Floats
from fastopt.losses.protocol import Loss, row_derivative

# Solvers are written for NumPy's arrays, which a `Vector` stands in for.
Array = Any

# A matrix is uploaded once to each GPU, for as long as a problem holds it.
_uploaded: "weakref.WeakKeyDictionary[Matrix, dict[int, DeviceMatrix]]" = weakref.WeakKeyDictionary()
_uploading = threading.Lock()


class _Slopes(NamedTuple):
    """The gain times the loss's derivatives, less any past ones. `u` keeps the derivatives unless it is empty."""

    loss: Loss
    y: Floats
    gains: Floats
    scale: float
    past: View
    u: View

    def respond(self, i: int, z: Floats, pulls: Floats) -> None:
        row_derivative(self.loss, self.y[i], z, 0, pulls)
        for k in range(z.size):
            slope, at = pulls[k] if self.gains[i] > 0 else 0.0, i * z.size + k
            if self.u.size:
                self.u.buffer[self.u.start + at] = slope
            past = self.past.buffer[self.past.start + at] if self.past.size else 0.0
            pulls[k] = self.scale * self.gains[i] * (slope - past)


class _Curved(NamedTuple):
    """The row's weighted Hessian times its scores."""

    curvatures: View
    weights: Floats

    def respond(self, i: int, z: Floats, pulls: Floats) -> None:
        shares, at = self.curvatures.buffer, self.curvatures.start + i * z.size
        if z.size > 1:
            couple(shares, at, self.weights[i], z, pulls)
        else:
            pulls[0] = self.weights[i] * shares[at] * z[0] if shares[at] != 0 else 0.0


def _over_rows(backend: "CudaBackend", loop: Any, *args: Any) -> Any:
    return backend.device.over_rows(loop, backend.loss, backend.samples, *args)


class CudaBackend(Backend):
    place = "cuda"

    def __init__(self, host: CpuBackend) -> None:
        super().__init__(host.matrix.shape, host.n_entries, host.largest_norm, host.loss, host.fit_intercept)
        self._host, self.device = host, Device()
        with _uploading:
            if self.device.gpu not in (copies := _uploaded.setdefault(host.matrix, {})):
                copies[self.device.gpu] = DeviceMatrix(host.matrix)
        self.matrix, self._weights = copies[self.device.gpu], self.from_host(host.samples.weights)
        self._y = self.from_host(host.samples.y)
        self.samples = Samples(self._y.kernel_view.buffer, self._weights.kernel_view.buffer)
        self.offset = None if host.offset is None else self.from_host(host.offset.ravel())

    @property
    def host(self) -> CpuBackend:
        return self._host

    def from_host(self, array: Any) -> Array:
        return Vector.from_host(self.device, array)

    def to_host(self, vector: Array) -> Floats:
        return vector.to_host()

    def zeros(self) -> Array:
        return Vector.zeros(self.device, self.n_coefficients + self.width)

    def per_score(self) -> Array:
        """A vector whose values are not set."""
        return Vector(self.device, (self.n_rows * self.width,))

    def with_loss(self, loss: Loss, shift: Array) -> "CudaBackend":
        other = copy.copy(self)
        other._spreads, other._curvature_cap = self._spreads, self._curvature_cap  # found once, for every such copy
        other.loss, other.offset = loss, shift if self.offset is None else self.offset + shift
        return other

    def spreads(self) -> Floats:
        return self._spreads

    @functools.cached_property
    def _spreads(self) -> Floats:
        def means(mapping: Mapping | None) -> Floats:
            return self.matrix.totals(self._weights, 0.0, mapping=mapping).to_host()[:-1]

        return spreads_of(means(Squares()), means(None) if self.fit_intercept else None)

    def with_best_intercept(self, x: Array) -> Array:
        x[:] = self._host.with_best_intercept(x.to_host())
        return x

    def product(self, x: Array) -> Array:
        return self.matrix.scores(x)

    def scores(self, x: Array) -> Array:
        return self.matrix.scores(x, self.offset)

    @functools.cached_property
    def _score_weights(self) -> Array:
        return self._weights if self.width == 1 else self.from_host(np.repeat(self._host.samples.weights, self.width))

    def weighted(self, per_score: Array) -> Array:
        return per_score * self._score_weights

    def column_sums(self, per_score: Array, mapping: Mapping | None = None) -> Array:
        return self.matrix.totals(per_score, self.fit_intercept, mapping=mapping)

    def sweep(self, x: Array) -> tuple[Array, Array, Array]:
        z, u = self.per_score(), self.per_score()
        response = _Slopes(self.loss, *self.samples, 1.0, self.device.nothing, u)
        more = {"response": response, "x": x, "offset": self.offset, "z": z}
        return z, u, self.matrix.totals(self.per_score(), self.fit_intercept, **more)

    def add_batch_gradients(
        self, x: Array, order: Array, gains: Array, out: Array, past: Array = None, intercept_scale: float = 1.0
    ) -> None:
        """In one launch, add the mean gradient of each equal run of the rows in `order` to its own row of `out`.

        Each row's gradient is times its gain, and less that of its `past` derivatives.
        """
        batch_size, nothing = order.size * x.size // out.size, self.device.nothing
        z, pulls = (Vector(self.device, (order.size * self.width,)) for _ in range(2))
        known = nothing if past is None else past
        response = _Slopes(self.loss, self.samples.y, gains.kernel_view.buffer, 1 / batch_size, known, nothing)
        self.matrix.visit(
            self.device, response, None, batch_size, self.fit_intercept * intercept_scale, order=order, x=x,
            offset=self.offset, z=z, pulls=pulls, totals=out,
        )  # fmt: skip

    def value(self, z: Array) -> float:
        return _over_rows(self, per_row.values, z)

    def derivatives(self, z: Array) -> Array:
        return self._per_score(per_row.derivatives, z)

    def curvatures(self, z: Array) -> Array:
        return self._per_score(per_row.curvatures, z)

    def _per_score(self, loop: Any, z: Array) -> Array:
        _over_rows(self, loop, z, out := self.per_score())
        return np.where(self._score_weights, out, 0.0) if self._host.has_ignored_rows else out

    def gap_sums(self, z: Array, u: Array) -> tuple[float, float, float]:
        return _over_rows(self, per_row.gaps, z, u)

    def blur(self, z: Array, nudge: float) -> float:
        return _over_rows(self, per_row.blurs, z, float(nudge)) if self.width == 1 else 0.0

    def hessian(self, z: Array) -> Hessian:
        return _CudaHessian(self, z)

    def curved_product(self, curvatures: Array, v: Array) -> Array:
        z, pulls = (Vector(self.device, curvatures.shape) for _ in range(2))
        return self.matrix.totals(
            pulls, self.fit_intercept, response=_Curved(curvatures, self.samples.weights), x=v, z=z
        )

    def gram_product(self, v: Floats) -> Floats:
        return self.curved_product(self._weights > 0, self.from_host(v)).to_host()

    @functools.cached_property
    def _labels(self) -> DeviceMatrix:
        """Each row's class, as a column."""
        parts = np.ones(self.n_rows), self._host.samples.y.astype(np.int32), np.arange(self.n_rows + 1)
        return DeviceMatrix(Matrix.over(sp.csr_array(parts, (self.n_rows, self.width))))

    def class_flows(self, u: Array) -> Floats:
        return self._labels.totals(self.weighted(u), 0.0).to_host().reshape(-1, self.width)[:-1]

    def times_by_class(self, u: Array, factors: Floats) -> Array:
        return u * self._labels.scores(self.from_host(np.repeat(np.append(factors, 0), self.width)))


class _CudaHessian(Hessian):
    def __init__(self, backend: CudaBackend, z: Array) -> None:
        self._backend, self._curvatures = backend, backend.curvatures(z)
        self._own = backend.own_curvatures(self._curvatures)
        self.product_cost = 2 * backend.n_entries * backend.width

    def product(self, v: Array) -> Array:
        return self._backend.curved_product(self._curvatures, v)

    def diagonal(self) -> Array:
        return self._backend.column_sums(self._own, Squares())

    def intercept_row(self) -> Array:
        return self._backend.column_sums(self._own)
