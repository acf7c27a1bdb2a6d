"""The command, from files to models and predictions."""

import gzip
import io
import json
import os
import shlex
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from reference import random_case
from scipy.special import expit
from scipy.stats import mannwhitneyu

import fastopt as fo
from fastopt.cli import main
from fastopt.linear_model import LogisticRegression

CASE = random_case("logistic", l2=1 / 120)
THREE = random_case("multinomial").y.astype(int)
POSITIVE = CASE.y > 0


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fo.write_libsvm("train.svm", CASE.X, np.where(POSITIVE, 4, -2))
    sp.save_npz("X.npz", sp.coo_array(CASE.X))


@pytest.fixture
def run(capsys):
    def run(command, code=0):
        try:
            ended = main(shlex.split(command))
        except SystemExit as stop:
            ended = stop.code
        out, err = capsys.readouterr()
        assert ended == code, err
        return (json.loads(out, parse_constant=pytest.fail) if "--json" in command else out), err

    return run


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ("", {}),
        ("-C 0.5 --no-intercept --solver saga:sampling=uniform", {"l2": 1 / 60, "intercept": False}),
        ("--penalty l1 --strength 0.02 --non-negative", {"l1": 0.02, "l2": 0, "lower": 0}),
        ("--penalty elasticnet --strength 0.1 --l1-ratio 0.2", {"l1": 0.02, "l2": 0.08}),
        ("--penalty l1ball:0.5", {"l2": 0, "within": fo.L1Ball(0.5)}),
        ("--penalty l2ball:0.3", {"l2": 0, "within": fo.L2Ball(0.3)}),
        ("--penalty simplex", {"l2": 0, "within": fo.Simplex()}),
        ("--strength 0.1 --class-weights -2=3,4.0=0.5", {"l2": 0.1, "weights": np.where(POSITIVE, 0.5, 3)}),
        ("--loss squared --strength 0.1", {"loss": "squared", "l2": 0.1, "y": np.where(POSITIVE, 4.0, -2)}),
    ],
)
def test_fit_solves_the_problem_that_it_is_told_to(run, options, changes):
    facts, _ = run(f"fit train.svm -o model --json {options}")
    CASE.but(**changes).check_solved(fit := fo.load_model("model").result)
    assert (facts["objective"], facts["gap"], facts["converged"], facts["rows"]) == (fit.objective, fit.gap, True, 120)


def test_balanced_class_weights_allow_for_sample_weights(run):
    np.savetxt("weights.txt", weights := np.where(POSITIVE, 5, 1) * (np.arange(120) % 3))
    run("fit train.svm -o model --weights weights.txt --class-weights balanced")
    masses = np.where(POSITIVE, weights[POSITIVE].sum(), weights[~POSITIVE].sum())
    CASE.but(weights=weights / masses, l2=1 / weights.sum()).check_solved(fo.load_model("model").result)


def test_predictions_and_metrics(run):
    run("fit train.svm -o model")
    z = CASE.dense @ (model := fo.load_model("model")).coef + model.intercept
    out, err = run("predict model train.svm")
    assert (out.split(), "accuracy" in err) == (np.where(z > 0, "4", "-2").tolist(), True)
    np.testing.assert_allclose(run("predict model train.svm --give scores --json")[0]["predictions"], z)
    facts, _ = run("predict model train.svm --give probabilities -o out --json")
    np.testing.assert_allclose(np.loadtxt("out"), np.r_[[[-2, 4]], np.c_[expit(-z), expit(z)]])
    assert facts["metrics"] == pytest.approx({
        "accuracy": np.mean((z > 0) == POSITIVE),
        "balanced_accuracy": (np.mean(z[POSITIVE] > 0) + np.mean(z[~POSITIVE] <= 0)) / 2,
        "log_loss": np.logaddexp(0, -CASE.y * z).mean(),
        "auc": mannwhitneyu(z[POSITIVE], z[~POSITIVE]).statistic / POSITIVE.sum() / (~POSITIVE).sum(),
    })  # fmt: skip


def test_a_regressions_metrics(run):
    np.save("y.npy", y := CASE.dense[:, 0] + CASE.y)
    run("fit X.npz --labels y.npy --loss squared -o model")
    facts, _ = run("predict model X.npz --labels y.npy --json")
    errors = facts["predictions"] - y
    mean_square = np.mean(errors**2)
    expected = {"rmse": mean_square**0.5, "mae": np.abs(errors).mean(), "r2": 1 - mean_square / y.var()}
    assert facts["metrics"] == pytest.approx(expected | {"mean_loss": mean_square / 2})


@pytest.mark.parametrize("loss", ["logistic", "multinomial"])
def test_a_matrix_with_words_for_labels(run, loss):
    words = np.array(["pear", "äpple", "dried fig"])[THREE]
    Path("labels.txt").write_bytes(("\ufeff" + " \r\n".join(words) + "\r\n\r\n").encode())
    run(f"fit X.npz --labels labels.txt --loss {loss} --strength 0.1 -o model")
    classes, codes = np.unique(words, return_inverse=True)
    if loss == "logistic":
        expected = fo.solve_many(fo.OneVsRest(CASE.X, words, penalty=fo.L2(0.1))).predict(CASE.X)
    else:
        expected = classes[fo.solve(fo.Problem(CASE.X, codes, loss, fo.L2(0.1))).predict(CASE.X)]
    assert run("predict model X.npz")[0].splitlines() == expected.tolist()
    facts, _ = run("predict model X.npz --labels labels.txt --give metrics --json")
    assert facts["metrics"]["accuracy"] == np.mean(expected == words)
    assert run(f"fit X.npz --labels labels.txt --loss {loss} --class-weights pear=0 --json")[0]["classes"] == [
        "dried fig",
        "äpple",
    ]


@pytest.mark.parametrize(
    "pair", [("007", "7"), ("1_2", "12"), ("1.10", "1.1"), ("inf", "1"), ("9" * 23, "9" * 22 + "8")]
)
def test_labels_that_are_codes_stay_as_they_are_written(run, pair):
    Path("labels.txt").write_text("\n".join(np.where(POSITIVE, *pair)))
    run("fit X.npz --labels labels.txt -o model")
    assert set(predicted := run("predict model X.npz -o -")[0].split()) == set(pair)
    Path("labels.txt").write_text(f"{pair[0]}\n" * 120)
    facts, _ = run("predict model X.npz --labels labels.txt --json")
    assert facts["metrics"]["accuracy"] == predicted.count(pair[0]) / 120


def test_a_number_is_one_label_however_it_is_written(run):
    Path("labels.txt").write_text("\n".join(words := np.where(POSITIVE, ["4", "+4", "4.0"] * 40, "-2")))
    assert run("fit X.npz --labels labels.txt -o model --json")[0]["classes"] == [-2, 4]
    expected = run("predict model train.svm --index-base 1 --json")[0]["metrics"]
    assert run("predict model X.npz --labels labels.txt --json")[0]["metrics"] == pytest.approx(expected)
    Path("labels.txt").write_text("\n".join(["other", *words[1:]]))
    assert run("predict model X.npz --labels labels.txt --json")[0]["metrics"]["unknown_labels"] == 1


@pytest.mark.parametrize("dtype", ["S", "M8[D]"])
def test_bytes_and_dates_are_shown_as_text(run, dtype):
    np.save("y.npy", np.where(POSITIVE, *(names := ["2020-01-01", "2021-01-01"])).astype(dtype))
    assert run(f"fit X.npz --labels y.npy -o model --class-weights {names[0]}=2 --json")[0]["classes"] == names
    assert set(run("predict model X.npz")[0].split()) == set(names)
    assert "auc" in run("predict model X.npz --labels y.npy --json")[0]["metrics"]


def test_a_test_file_is_read_with_the_models_base_and_width(run, monkeypatch):
    fo.write_libsvm("train.svm", CASE.X, CASE.y, index_base=0)
    Path("test.svm").write_text("1 1:2 3:1\n1 2:1 999:5\n")
    run("fit train.svm -o model")
    run("convert test.svm test.csr")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("test.svm").read_bytes())))
    w, b = (model := fo.load_model("model")).coef, model.intercept
    for data in ("test.svm", "test.csr", "-"):
        facts, err = run(f"predict model {data} --give scores --json")
        assert facts["predictions"] == pytest.approx([2 * w[1] + w[3] + b, w[2] + b])
        assert (facts["dropped_entries"], "beyond the model's" in err) == (1, True)
    fo.save_model("model", CASE.solve())  # which knows no base
    assert "from 0 or from 1" in run("predict model test.svm", 1)[1]


@pytest.mark.parametrize("base", [0, 1])
def test_a_base_that_is_given_means_the_same_to_predict_and_convert(run, base):
    fo.write_libsvm("train.svm", CASE.X, CASE.y, index_base=1 - base)
    Path("test.svm").write_text("1 2:3\n")
    run("fit train.svm -o model")
    run(f"convert test.svm test.csr --index-base {base}")
    model = fo.load_model("model")
    for data in f"test.svm --index-base {base}", "test.csr":
        facts, err = run(f"predict model {data} --give scores --json")
        assert facts["predictions"] == pytest.approx([3 * model.coef[2 - base] + model.intercept])
        assert f"index {base} is taken as the training file's index {1 - base}" in err


@pytest.mark.parametrize(("base", "guess"), [(0, 1), (1, 0), (None, 1)])
def test_a_wrong_guess_at_the_base_is_refused_though_the_width_matches(run, base, guess):
    fo.save_model("model", fit := CASE.solve(), index_base=base)
    Path("test.svm").write_text(f"1 {guess}:1 {fit.coef.size - 1 + guess}:1\n")
    model, chunks = fo.load_model("model"), fo.read_libsvm_chunks("test.svm")
    mapped = fo.convert_libsvm("test.svm", "test.csr"), fo.write_mapped("chunks.csr", chunks)
    for X, _ in fo.read_libsvm("test.svm"), *chunks, *mapped:
        with pytest.raises(ValueError, match="may be shifted"):
            model.predict(X)
    model.predict(fo.read_libsvm("test.svm", index_base=guess).X)
    run("predict model test.csr", 0 if base == 0 else 1)


@pytest.mark.parametrize("base", [0, 1])
def test_a_fit_knows_its_files_base_and_refuses_a_guess_at_the_other(base):
    fo.write_libsvm("train.svm", CASE.X, CASE.y, index_base=base)
    Path("test.svm").write_text(f"1 {1 - base}:1 {8 - base}:1\n")
    train, guessed = fo.read_libsvm("train.svm"), fo.read_libsvm("test.svm")
    terms = "logistic", fo.L2(1e-2)
    result, streamed = fo.solve(problem := fo.Problem(*train, *terms)), fo.solve(fo.Stream([train], *terms))
    fo.save_model("model", result)
    fits = [result, streamed, fo.load_model("model"), fo.solve_many(fo.OneVsRest(train.X, THREE, *terms))]
    fits += [fo.path(problem, n_points=2)[1], fo.cross_validate(problem, folds=2, n_points=2).result]
    assert guessed.n_features == train.n_features
    for fit in *fits, LogisticRegression().fit(*train):
        with pytest.raises(ValueError, match="may be shifted"):
            fit.predict(guessed.X)
        assert fit.predict(train.X).shape == (120,)
    for job in (
        lambda: fo.solve(problem, validation=guessed),
        lambda: fo.solve(fo.Stream([train, guessed], *terms)),
        lambda: fo.solve(fo.Stream([guessed], *terms), warm_start=streamed),
    ):
        with pytest.raises(ValueError, match="may be shifted"):
            job()
    for fit in fits:
        assert (fo.read_libsvm("train.svm", like=fit).X != train.X).nnz == 0


@pytest.mark.parametrize("pair", [("007", "7"), ("1.1", "1.10"), (str(2**53), str(2**53 + 1))])
def test_convert_never_merges_labels_that_fit_tells_apart(run, pair):
    Path("y.txt").write_text("\n".join(pair * 60))
    assert f"{pair[0]} (line 1) and {pair[1]} (line 2)" in run("convert X.npz X.csr --labels y.txt", 1)[1]
    assert not Path("X.csr").exists()
    Path("y.txt").write_text("1\n+1\n2.0\n" * 40)
    run("convert X.npz X.csr --labels y.txt")
    assert fo.read_mapped("X.csr").y.tolist() == [1, 1, 2] * 40


def test_hashed_features_take_memory_for_those_that_occur(run):
    X = sp.csr_array(CASE.X)
    wide = sp.csr_array((X.data, X.indices * 10**7, X.indptr), (120, 2 * 10**9))
    fo.write_libsvm("wide.svm", wide, CASE.y)
    objective = run("fit train.svm -o narrow --json")[0]["objective"]
    run("fit wide.svm -o model")  # compiles
    tracemalloc.start()
    facts, _ = run("fit wide.svm -o model --json")
    scores = run("predict model wide.svm --give scores --json")[0]["predictions"]
    assert fo.load_model("model").result.converged
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (facts["columns"], facts["objective"], peak < 50 << 20) == (2 * 10**9, pytest.approx(objective), True)
    np.testing.assert_allclose(scores, fo.load_model("narrow").predict_scores(X), atol=1e-3)


def test_empty_columns_stay_where_they_can_take_up_a_simplex(run):
    X = sp.csr_array(CASE.X)
    fo.write_libsvm("wide.svm", sp.csr_array((X.data, X.indices * 5000, X.indptr), (120, 40_000)), CASE.y)
    run("fit wide.svm -o model --penalty simplex:50 --tol 1e-4")
    with_slack = CASE.but(X=sp.hstack([X, np.zeros((120, 1))], "csr"), l2=0, within=fo.Simplex(50))
    assert fo.load_model("model").result.objective == pytest.approx(with_slack.optimum, rel=1e-4)


@pytest.mark.parametrize("labels", [POSITIVE, THREE], ids=["two", "three"])
def test_a_hashed_models_result_has_every_column(run, labels):
    X = sp.csr_array(CASE.X)
    wide = sp.csr_array((X.data, X.indices * 10**4, X.indptr), (120, 10**5))
    fo.write_libsvm("wide.svm", wide, labels)
    run("fit wide.svm -o model")
    model = fo.load_model("model")
    assert model.columns.size < 10
    np.testing.assert_allclose(model.result.predict_scores(wide), model.predict_scores(wide))
    start, y = (model.result, labels) if labels is POSITIVE else (model.result.results[0], labels == 0)
    resumed = fo.solve(fo.Problem(wide, y, "logistic", fo.L2(1 / 120)), warm_start=start)
    assert resumed.history.objective[0] == pytest.approx(start.objective)


def test_converted_data_gives_the_same_fit(run):
    np.savetxt("labels.txt", CASE.y)
    run("convert train.svm text.csr")
    assert run("convert X.npz matrix.csr --labels labels.txt --json")[0]["entries"] == sp.csr_array(CASE.X).nnz
    assert len({run(f"fit {data} --json")[0]["objective"] for data in ("train.svm", "text.csr", "matrix.csr")}) == 1


def test_a_cross_validated_strength_can_be_given_again(run):
    facts, _ = run("fit train.svm --penalty elasticnet --cv 3 --json")
    choice = fo.cross_validate(CASE.but(l1=1, l2=1).problem(), folds=3)
    assert facts["strength"] == pytest.approx(2 * choice.strength)
    again, _ = run(f"fit train.svm --penalty elasticnet --strength {facts['strength']} --json")
    assert again["objective"] == pytest.approx(facts["objective"])


def test_compare_writes_a_table_json_and_a_plot(run):
    out, _ = run("compare train.svm --solvers newton saga:step=0.01 --seeds 2 --plot race.png -o race.json")
    assert [line.split()[0] for line in out.splitlines()[-2:]] == ["newton", "saga(step=0.01)"]
    assert json.loads(Path("race.json").read_text())["optimum"] == pytest.approx(CASE.solve().objective)
    assert Path("race.png").read_bytes().startswith(b"\x89PNG")


def test_a_plot_that_fails_leaves_the_json_alone(run, monkeypatch):
    def fail(*_, **__):
        raise OSError("no room")

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", fail)
    run("compare train.svm --solvers newton --seeds 1 --plot race.png -o race.json", 1)
    assert sorted(os.listdir()) == ["X.npz", "train.svm"]


def test_predictions_are_compressed_as_their_name_says(run):
    run("fit train.svm -o model")
    run("predict model train.svm -o out.gz")
    assert gzip.decompress(Path("out.gz").read_bytes()).decode() == run("predict model train.svm")[0]


@pytest.mark.skipif(sys.platform == "win32", reason="no /dev/fd")
@pytest.mark.parametrize("mode", ["a", "w"])
def test_a_file_that_the_shell_has_open_keeps_what_is_in_it(run, mode):
    run("fit train.svm -o model")
    with open("log", mode) as log:
        print("before", file=log, flush=True)
        run(f"predict model train.svm -o /dev/fd/{log.fileno()}")
        print("after", file=log)
    assert Path("log").read_text() == f"before\n{run('predict model train.svm')[0]}after\n"


def test_a_read_only_file_is_not_replaced(run, monkeypatch):
    Path("model").write_text("old")
    Path("model").chmod(0o444)
    monkeypatch.setattr(os, "access", lambda path, _: os.stat(path).st_mode & 0o200)  # even for root
    assert "model: Permission denied" in run("fit train.svm -o model", 1)[1]
    with pytest.raises(PermissionError):
        fo.save_model("model", CASE.solve())
    assert Path("model").read_text() == "old"


@pytest.mark.skipif(sys.platform == "win32", reason="no groups")
def test_a_replaced_file_has_the_same_readers(run):
    Path("model").touch()
    os.chmod("model", 0o640)
    os.chown("model", -1, group := max(os.getgroups() or [os.getgid()]) if os.geteuid() else 12345)
    run("fit train.svm -o model")
    assert (os.stat("model").st_mode & 0o777, os.stat("model").st_gid) == (0o640, group)


def test_stopping_short_has_its_own_exit_code(run):
    facts, err = run("fit train.svm -o model --solver saga --max-epochs 1 --json", 3)
    assert (facts["status"], fo.load_model("model").result.converged) == ("max_epochs", False)
    assert (err.count("\n"), err.startswith("fastopt: warning: saga stopped")) == (1, True)


@pytest.mark.parametrize("limit", ["--max-epochs 1", "--max-seconds 0"])
def test_advice_names_the_commands_options(run, limit):
    out, err = run(f"fit train.svm --solver sgd {limit}", 3)
    assert all(f"{limit.split()[0]} ran out" in text and not {"_", "="} & set(text) for text in (out, err))


@pytest.mark.parametrize("solver", ["gd", "fista", "subgradient", "sgd", "mirror"])
def test_first_order_solvers_fit_and_race(run, solver):
    facts, _ = run(f"fit train.svm --solver {solver} --tol 1e-2 --json")
    assert facts["objective"] == pytest.approx(CASE.solve().objective, rel=1.1e-2)
    facts, _ = run(f"compare train.svm --solvers {solver} --seeds 1 --accuracies 1e-2 --max-seconds 60 --json")
    assert facts["table"][0]["n_reached"] == 1


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("fit absent.svm", 1, "absent.svm: No such file"),
        ("fit bad.svm -o model", 1, "bad.svm, line 2: the value 'nan' must be finite"),
        ("fit empty.svm", 1, "has no rows"),
        ("fit train.svm -o ./train.svm", 1, "is an input"),
        ("fit train.svm -o nowhere/model", 1, "nowhere/model: No such file"),
        ("fit train.svm -o new/", 1, "new/: Is a directory"),
        ("fit train.svm -o -", 1, "name a file"),
        ("fit train.svm --class-weights 7=1", 1, "for the labels -2, 4"),
        ("fit train.svm --class-weights 4=0", 1, "at least two labels"),
        ("fit train.svm --penalty l1 --solver sag", 1, "sag needs an L2 penalty"),
        ("fit train.svm --penalty none --cv", 1, "no strength"),
        ("fit train.svm --penalty simplex:2 -C 1", 1, "no strength"),
        ("fit train.svm --penalty l1ball", 2, "needs one size"),
        ("fit train.svm --penalty l2ball:-1", 2, "radius must be"),
        ("fit train.svm --penalty l1:0.1", 2, "see --strength"),
        ("fit train.svm --penalty l1ball:1 --non-negative", 1, "cannot be combined"),
        ("fit train.svm --tol -1e-3", 1, "tol must be at least 0"),
        ("fit X.npz", 1, "--labels"),
        ("fit X.npz --labels real.txt", 1, "look like measurements"),
        ("fit X.npz --labels heading.txt", 1, "is its first line a heading?"),
        ("fit X.npz --labels gap.txt", 1, "gap.txt, line 2: the value is missing"),
        ("fit X.npz --labels comma.txt --loss squared", 1, "comma.txt, line 2: '0,5' is not a number"),
        ("fit X.npz --labels zip.npy", 1, "zip.npy is not a whole .npy array"),
        ("fit cut.npz --labels real.txt", 1, "cut.npz is not a sound matrix"),
        ("predict train.svm train.svm", 1, "train.svm is not a fastopt model"),
        ("predict model train.svm -o model", 1, "is an input"),
        ("convert train.svm train.svm", 1, "is an input"),
        ("fit train.svm --loss quantile:2", 2, "level must be above 0"),
        ("fit train.svm --solver saga:stpe=1", 2, "saga has no setting 'stpe'"),
        ("fit train.svm -C 1 --cv", 2, "not allowed with"),
        ("", 2, "COMMAND"),
    ],
)
def test_a_failure_is_one_line_and_changes_nothing(run, command, code, message):
    files = {"bad.svm": "1 1:1\n0 1:nan", "empty.svm": "", "model": "old", "cut.npz": "PK", "zip.npy": "PK\3\4"}
    columns = {
        "real": np.arange(120) / 7,
        "heading": ["y", *[1] * 120],
        "gap": [1, "NA"] * 60,
        "comma": [1, "0,5"] * 60,
    }
    for name, text in (files | {f"{name}.txt": "\n".join(map(str, rows)) for name, rows in columns.items()}).items():
        Path(name).write_text(text)
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    out, err = run(command, code)
    assert (out, err.count("\n"), message in err) == ("", 1, True), err
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before


@pytest.mark.parametrize("command", ["fit", "predict", "compare", "convert", "demo"])
def test_each_commands_help_has_an_example(run, command):
    assert f"example: fastopt {command}" in run(f"{command} --help")[0]
