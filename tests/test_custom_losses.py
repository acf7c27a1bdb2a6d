"""Users' losses: copies of ours against cvxpy, the checker, and definitions that change."""

import math
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from reference import LEVEL, random_case

import fastopt as fo


class Logistic(fo.CustomLoss):  # named like the built-in one, and as naive as can be
    targets = "signs"

    def value(self, y, z):
        return math.log(1 + math.exp(-y * z))

    def derivative(self, y, z):
        return -y * self.miss(y * z)

    def miss(self, margin):
        return 1 / (1 + np.exp(margin))

    def mean(self, z):
        return 1 / (1 + np.exp(-z))


@dataclass
class Pinball(fo.CustomLoss):
    level: float

    def value(self, y, z):
        return max(self.level * (y - z), (1 - self.level) * (z - y))

    def derivative(self, y, z):
        return 1 - self.level if z > y else -self.level


class Counts(fo.CustomLoss):
    targets = "counts"

    def value(self, y, z):
        return math.exp(z) - y * z + fo.xlogx(y) - y

    def derivative(self, y, z):
        return math.exp(z) - y


@dataclass
class Square(fo.CustomLoss):
    """Every method given, each with a fault that can be turned on."""

    shift: float = 0.0
    ripple: float = 0.0
    slope: float = 1.0
    bend: float = 1.0
    dual: float = 1.0
    step: float = 1.0

    def value(self, y, z):
        return (z - y) ** 2 / 2 + self.shift + self.ripple * (1 + math.cos(z))

    def derivative(self, y, z):
        return self.slope * (z - y) - self.ripple * math.sin(z)

    def curvature(self, y, z):
        return self.bend

    def conjugate(self, y, u):
        return u * y + self.dual * u * u / 2

    def dual_step(self, y, z, u, q):
        return (z - y + q * u) / (self.step + q)


COPIES = {"logistic": Logistic(), "quantile": Pinball(LEVEL), "poisson": Counts()}


def problem_of(case, loss=None):
    options = {"fit_intercept": case.intercept, "sample_weight": case.weights, "offset": case.offset}
    return fo.Problem(case.X, case.y, loss or COPIES[case.loss], case.problem().penalty, **options)


@pytest.mark.parametrize(
    ("loss", "solver"),
    [
        *(("logistic", solver) for solver in ("newton", "cd", "sdca", "saga", "sag", "svrg", "fista")),
        *(("quantile", solver) for solver in ("newton", "cd")),
        ("poisson", "newton"),
    ],
)
def test_copies_reach_the_optimum_with_a_true_gap_all_the_way(loss, solver):
    for seed, penalty in enumerate([{"l2": 0.03}, {"l1": 0.02}, {"l2": 1e-3, "intercept": False}]):
        case = random_case(loss, seed=seed, weighted=True, **penalty)
        if case.suits(solver):
            results = list(fo.steps(problem_of(case), solver))
            for result in results[:20]:
                case.check_claims(result)
            case.check_solved(results[-1])


def test_streams_and_predictions_follow_the_built_in_loss():
    case = random_case("logistic", l2=0.03)
    ours, theirs = (
        fo.solve(fo.Stream([(case.X, case.y)], loss, fo.L2(0.03)), fo.SGD(step=0.1))
        for loss in (Logistic(), "logistic")
    )
    np.testing.assert_allclose(ours.predict_proba(case.X), theirs.predict_proba(case.X), rtol=1e-10)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(ours)).predict(case.X), theirs.predict(case.X))


def test_limits_are_stated_plainly(tmp_path):
    case = random_case("quantile", l2=0.03)
    with pytest.raises(ValueError, match="saga needs a smooth loss, so it cannot take the Pinball loss"):
        fo.solve(problem_of(case), "saga")
    with pytest.raises(TypeError, match="one of fastopt's losses"):
        fo.save_model(tmp_path / "model.fo", fo.solve(problem_of(case), "newton"))
    case = random_case("logistic")
    with pytest.warns(fo.ConvergenceWarning, match="separate the labels"):
        fo.solve(problem_of(case.but(y=np.sign(case.X @ np.ones(8) - 1))))


def test_the_checker_learns_the_shape():
    assert fo.verify_loss(Square()) == {"smooth": True, "largest_curvature": 1, "derived": []}
    assert fo.verify_loss(Logistic())["largest_curvature"] == pytest.approx(0.25, rel=1e-4)
    for scale in 10.0 ** np.arange(-9, 10, 3):
        y = scale * np.random.default_rng(0).gamma(2, size=50)
        assert fo.verify_loss(Counts(), y)["largest_curvature"] == math.inf
        assert fo.verify_loss(Counts(), y)["smooth"]
        assert fo.verify_loss(Square(), y + scale * 1000)["smooth"]
        assert not fo.verify_loss(Pinball(0.9), y)["smooth"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"shift": -1e-3}, "value must never be negative"),
        ({"ripple": 3.0}, "value must be convex"),
        ({"slope": 1.001}, "derivative does not match value"),
        ({"bend": 1.1}, "curvature does not match derivative"),
        ({"dual": 0.9999}, "conjugate is not the supremum"),
        ({"dual": 1.0001}, "conjugate is not the supremum"),
        ({"step": 1.2}, "dual_step is not the maximiser"),
    ],
)
def test_a_wrong_formula_is_refused_by_name(fault, message):
    with pytest.raises(ValueError, match=f"Square.{message}"):
        problem_of(random_case(), Square(**fault))


def test_a_conjugate_must_be_infinite_outside_its_domain():
    class Unbounded(Pinball):
        def conjugate(self, y, u):
            return u * y

    with pytest.raises(ValueError, match=r"conjugate is not the supremum .* may be math\.inf"):
        fo.verify_loss(Unbounded(0.5))


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({}, r"Mine needs a plain method derivative\(self, y, z\)"),
        ({"derivative": lambda self, z: z}, r"Mine needs a plain method derivative\(self, y, z\)"),
        ({"derivative": lambda self, y, z: self.typo}, "Mine.derivative cannot be compiled: Unknown attribute 'typo'"),
        ({"derivative": lambda self, y, z: None}, "must return one number"),
    ],
)
def test_a_missing_or_unusable_method_gets_one_line(methods, message):
    mine = type("Mine", (fo.CustomLoss,), {"value": lambda self, y, z: z * z, **methods})
    with pytest.raises(TypeError, match=message) as caught:
        fo.verify_loss(mine())
    assert "\n" not in str(caught.value)


CELL = """
import fastopt as fo
def scaled(x): return SCALE * x
class Squared(fo.CustomLoss):
    def value(self, y, z): return scaled({0} * (z - y) ** 2)
    def derivative(self, y, z): return scaled({0} * 2 * (z - y))
def curvature(): return round(fo.verify_loss(Squared())["largest_curvature"])
"""


def test_new_code_or_globals_under_an_old_name_are_never_stale():
    exec(CELL.format(1), notebook := {"SCALE": 1.0})
    assert notebook["curvature"]() == 2
    notebook["SCALE"] = 5.0
    assert notebook["curvature"]() == 10
    exec(CELL.format(3), notebook)
    assert notebook["curvature"]() == 30


def test_another_process_loads_the_same_code_and_compiles_other_code(tmp_path):
    def run(scale):
        count = "sum(fo.losses.custom._tabulate.stats.cache_misses.values())"
        script = f"SCALE = {scale}\n{CELL.format(1)}\nprint(curvature(), {count})"
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()

    assert [run(1), run(1), run(2)] == [["2", "1"], ["2", "0"], ["4", "1"]]


@dataclass
class Costly(fo.CustomLoss):
    """A squared loss with a cost for each target. Its derivative is off for targets above the limit."""

    costs: np.ndarray
    limit: float = math.inf
    targets = "counts"

    def value(self, y, z):
        return self.costs[int(y)] * (z - y) ** 2

    def derivative(self, y, z):
        return self.costs[int(y)] * 2 * (z - y) + (y > self.limit)


def test_streams_and_online_learners_check_a_loss_as_targets_arrive():
    X, low, loss = random_case().X, np.arange(120.0) % 2, Costly(np.ones(9), limit=5.0)
    with pytest.raises(ValueError, match="derivative does not match value") as refusal:
        fo.solve(fo.Stream([(X, low), (X, low + 7)], loss))
    np.testing.assert_array_equal(refusal.value.result.coef, fo.solve(fo.Stream([(X, low)], loss)).coef)
    learner = fo.online.OnlineGradientDescent(8, loss=loss)
    with pytest.raises(ValueError, match="derivative does not match value"):
        learner.run(X, low + 7)
    assert learner.rounds == 0


def test_an_array_that_is_too_short_for_the_targets_is_refused():
    with pytest.raises(ValueError, match=r"Costly\.value reads past an array at y=3"):
        fo.Problem(np.eye(4), [0, 1, 2, 3], Costly(np.ones(3)))
