"""Saved models: they predict as before, and a file is whole or refused."""

import json
import os
import pickle
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reference import random_case
from scipy.special import expit

import fastopt as fo

FIXTURES = Path(__file__).parent / "models"
CASE = random_case("logistic", l2=0.01)
THREE = np.arange(len(CASE.y)) % 3


@pytest.fixture(scope="module")
def result():
    return CASE.solve("newton")


def test_models_of_version_1_still_open():
    """These files must never be written again. Their coefficients are small whole numbers."""
    X = np.array([[1.0, 0, 2, 0], [0, -1, 0, 5]])
    binary = fo.load_model(FIXTURES / "version-1-binary.fo")
    assert (binary.n_features, binary.index_base, binary.notes, binary.result.status) == (4, 0, {"run": 7}, "gap")
    assert binary.predict(X).tolist() == ["späm", "ham"]
    np.testing.assert_allclose(binary.predict_proba(X)[:, 1], expit([5.5, -1.5]))

    many = fo.load_model(FIXTURES / "version-1-one-against-rest.fo")
    assert many.predict_scores(X).tolist() == [[1, 5, -1], [0, 1, 2]]
    assert (many.predict(X).tolist(), many.coef.shape, many.index_base) == ([7, 30], (4, 3), 1)

    quantile = fo.load_model(FIXTURES / "version-1-quantile.fo")
    assert (quantile.result.loss, quantile.result.gap, quantile.index_base) == (fo.Quantile(0.9), np.inf, None)
    assert quantile.predict(X).tolist() == [5.5, -1.5]

    multinomial = fo.load_model(FIXTURES / "version-1-multinomial.fo")
    assert multinomial.predict(X).tolist() == [1, 2]
    np.testing.assert_allclose(multinomial.predict_proba(X)[1], np.exp([0, 1, 2]) / np.exp([0, 1, 2]).sum())


@pytest.mark.parametrize(
    "make",
    [
        lambda: CASE.solve("newton"),
        lambda: fo.solve(fo.Problem(CASE.X, THREE, "multinomial", fo.L2(0.1))),
        lambda: fo.solve_many(fo.OneVsRest(CASE.X, np.array(["b", "a", "c"])[THREE], penalty=fo.L2(0.1))),
        lambda: fo.solve_many(fo.MultiOutput(CASE.X, np.c_[CASE.y, THREE == 0], "logistic", fo.L2(0.1))),
    ],
    ids=["binary", "multinomial", "one against the rest", "many outputs"],
)
def test_a_loaded_model_predicts_the_same_bits_and_saves_the_same_bytes(tmp_path, make):
    fo.save_model(tmp_path / "first", fit := make(), index_base=0, notes={"rows": np.int64(120)})
    model = fo.load_model(tmp_path / "first")
    for name in ("predict", "predict_scores", "predict_proba"):
        np.testing.assert_array_equal(getattr(model, name)(CASE.X), getattr(fit, name)(CASE.X), strict=True)
    np.testing.assert_array_equal([model.result.objective, model.result.gap], [fit.objective, fit.gap])
    assert (model.index_base, model.notes, model.result.converged) == (0, {"rows": 120}, True)
    fo.save_model(tmp_path / "second", model)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["no\n", "sí"]),
        np.array([b"\xff", b"b"]),
        np.array([True, False]),
        np.array([2**63 + 1, 3], np.uint64),
        np.array([0.1, 2], np.float32),
        np.array(["a", np.int64(4)], object),
        np.array(["2020-01-01", "2021-02-03"], "datetime64[ns]"),
    ],
    ids=lambda labels: labels.dtype.str,
)
def test_labels_keep_their_type(tmp_path, result, labels):
    fo.save_model(tmp_path / "model", result, classes=labels)
    expected = labels[(CASE.dense @ result.coef + result.intercept > 0) * 1]
    np.testing.assert_array_equal(fo.load_model(tmp_path / "model").predict(CASE.X), expected, strict=True)


def test_what_cannot_be_saved_is_refused_and_the_old_file_kept(tmp_path, result):
    (path := tmp_path / "model").write_bytes(b"old")
    for options, message in [
        ({"classes": [1, 2, 3]}, "the model's 2 labels"),
        ({"classes": [object(), 1]}, "cannot be saved"),
        ({"notes": {"a": object()}}, "not JSON serializable"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fo.save_model(path, result, **options)
    assert (os.listdir(tmp_path), path.read_bytes()) == (["model"], b"old")


def test_no_cut_or_changed_byte_gives_another_model(tmp_path):
    whole, path = (FIXTURES / "version-1-one-against-rest.fo").read_bytes(), tmp_path / "model"
    original, X, refusals = fo.load_model(FIXTURES / "version-1-one-against-rest.fo"), np.eye(4), []
    changed = [whole[:k] + bytes([whole[k] ^ 1 << k % 8]) + whole[k + 1 :] for k in range(len(whole))]
    for content in changed + [whole[:k] for k in range(0, len(whole), 9)]:
        path.write_bytes(content)
        try:
            model = fo.load_model(path)
        except ValueError as fault:
            refusals.append(str(fault))
        else:  # a date, or another field that holds none of the model
            np.testing.assert_array_equal(model.predict_scores(X), original.predict_scores(X))
            assert (model.classes.tolist(), model.index_base) == (original.classes.tolist(), 1)
    assert len(refusals) > len(whole) / 2
    assert all("model is not a fastopt model, or is damaged" in refusal for refusal in refusals)


def test_a_newer_file_asks_for_an_upgrade(tmp_path):
    with zipfile.ZipFile(tmp_path / "model", "w") as archive:
        archive.writestr("fastopt-model.json", json.dumps({"version": 99}))
    with pytest.raises(ValueError, match="version 99, from a newer fastopt"):
        fo.load_model(tmp_path / "model")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize(("handling", "code"), [("SIG_IGN", 1), ("SIG_DFL", -getattr(signal, "SIGXFSZ", 0))])
def test_a_full_disk_or_a_kill_leaves_the_previous_model(tmp_path, handling, code):
    """At the limit on a file's size, a write fails as on a full disk; or the signal kills the process in mid-write."""
    (path := tmp_path / "model").write_bytes(before := (FIXTURES / "version-1-binary.fo").read_bytes())
    program = f"""
import resource, signal, sys, fastopt as fo
model = fo.load_model(sys.argv[1])
signal.signal(signal.SIGXFSZ, signal.{handling})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600))
fo.save_model(sys.argv[1], model, index_base=1)
"""
    ended = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert (ended.returncode, path.read_bytes()) == (code, before)
    if code == 1:
        assert (f"File too large: '{path}'" in ended.stderr, os.listdir(tmp_path)) == (True, ["model"])


def test_saving_keeps_a_link_and_a_private_mode(tmp_path, result):
    (tmp_path / "model").touch(0o600)
    (link := tmp_path / "latest").symlink_to("model")
    fo.save_model(link, result)
    assert (link.is_symlink(), link.stat().st_mode & 0o777) == (True, 0o600)
    np.testing.assert_array_equal(fo.load_model(tmp_path / "model").coef, result.coef)


def test_a_data_frame_in_another_order_or_with_other_names_is_refused(tmp_path):
    case = random_case(l2=0.1)
    frame = pd.DataFrame(case.dense, columns=list("abcdefgh"))
    problem, swapped = case.but(X=frame).problem(), frame[list("abdcefgh")]
    fo.save_model(tmp_path / "model", result := fo.solve(problem))
    for fit in result, fo.load_model(tmp_path / "model"), fo.solve_many(fo.MultiOutput(frame, case.y[:, None])):
        with pytest.raises(ValueError, match="column 2 is 'd', not 'c'"):
            fit.predict(swapped)
        with pytest.raises(ValueError, match="other columns than the model: column 0 is 'b', not 'a'"):
            fit.predict(frame.assign(i=7.0).iloc[:, 1:])
        for same in frame, pd.DataFrame(case.dense):
            np.testing.assert_array_equal(fit.predict(same), fit.predict(frame.to_numpy()))
    with pytest.raises(ValueError, match="another order"):
        fo.solve(problem, validation=(swapped, case.y))
    with pytest.raises(ValueError, match="another order"):
        fo.solve(fo.Stream([(frame, case.y), (swapped, case.y)]))


def test_a_cross_validations_choice_is_saved_as_its_result(tmp_path):
    choice = fo.cross_validate(random_case(l2=1).problem(), folds=2, n_points=2)
    fo.save_model(tmp_path / "model", choice)
    np.testing.assert_array_equal(fo.load_model(tmp_path / "model").coef, choice.result.coef)


def test_a_model_pickled_with_its_fit_named_result_opens(result):
    old = object.__new__(fo.Model)
    vars(old).update(result=result, n_features=8, index_base=None, notes={}, columns=None)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(old)).predict(CASE.X), result.predict(CASE.X))
