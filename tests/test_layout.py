"""Imports point down the manual's layout, and a new loss, penalty or solver takes a class and a line."""

import ast
import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from reference import random_case

import fastopt as fo
from fastopt.cli import main
from fastopt.losses import LOSSES
from fastopt.solvers import SOLVERS
from fastopt.solvers.base import Solver

PACKAGE = Path(fo.__file__).parent
MANUAL = (Path(__file__).parent.parent / "docs" / "development.md").read_text("utf-8")
LAYERS = re.findall(r"^\| (`.*?) \|", MANUAL.partition("## Layout")[2].partition("\n## ")[0], re.MULTILINE)
DEPTHS = {name: depth for depth, row in enumerate(LAYERS) for name in re.findall(r"`(\w+)(?:/|\.py)`", row)}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_the_manual_places_every_part_and_imports_point_down():
    parts = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    parts = {path: part for path, part in parts.items() if not part.startswith("__")}
    assert set(parts.values()) == set(DEPTHS)
    imports = ((path, part, name) for path, part in parts.items() for name in imported_by(path))
    upward = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path, part, name in imports
        if name.startswith("fastopt.") and DEPTHS.get(name.split(".")[1], 0) < DEPTHS[part]
    ]
    assert not upward


class Steep(NamedTuple):
    scale: float = 1.0

    def value(self, y, z):
        return self.scale * (z - y) ** 2 / 2

    def derivative(self, y, z):
        return self.scale * (z - y)

    def curvature(self, y, z):
        return self.scale

    def conjugate(self, y, u):
        return u * (y + u / (2 * self.scale))


@dataclass(frozen=True)
class Relay(Solver):
    name = "relay"
    to: str = "cd"

    def objection(self, loss, penalty):
        return SOLVERS[self.to].objection(loss, penalty)

    def start(self, context, iterate):
        return SOLVERS[self.to].start(context, iterate)


def test_a_registered_loss_and_solver_reach_the_command_and_saved_models(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(LOSSES, "steep", Steep)
    monkeypatch.setitem(SOLVERS, "relay", Relay())
    monkeypatch.chdir(tmp_path)
    case = random_case(l2=0.1)
    fo.write_libsvm("train.svm", case.X, case.y)
    assert (
        main(shlex.split("fit train.svm -o model --loss steep:3 --strength 0.3 --solver relay:to=newton --json")) == 0
    )
    assert json.loads(capsys.readouterr().out)["objective"] == pytest.approx(3 * case.optimum, rel=1e-6)
    model = fo.load_model("model")
    assert (type(model.result.loss), model.result.loss.scale, model.result.solver) == (Steep, 3, "newton")
    np.testing.assert_allclose(model.predict(case.X), case.X @ case.solution[0] + case.solution[1], atol=1e-2)


def test_a_penalty_inside_the_package_needs_only_a_value_and_a_prox():
    class Ridge(fo.SeparablePenalty):
        __module__ = "fastopt.penalties.ridge"

        def value(self, j, w):
            return w * w / 2

        def prox(self, j, v, step):
            return v / (1 + step)

    fo.verify_penalty(Ridge(), 3)
    assert Ridge().bind(3, 1, None).terms(np.arange(2), np.array([1.0, 4.0])).tolist() == [0.5, 8]
