"""Print a Markdown table of fastopt's time beside the fastest peer's, and plot error against time."""

import argparse
import json
import math
import os
import statistics
import warnings
from pathlib import Path

from ..public_data import FOLDER
from ..workloads import WORKLOADS
from . import peers
from .contest import Contest, fastopt_entry
from .others import OTHERS


def compare(name, entries, arguments):
    """Print a row, and return the ratio and everyone's trials."""
    contest, saved = Contest(WORKLOADS[name]), FOLDER / f"{name}.json"
    if not (arguments.rematch and saved.exists()):
        saved.write_text(json.dumps(contest.survey(entries, arguments.limit)))
    trials = json.loads(saved.read_text())
    finishers = sorted((best, peer) for peer in trials if (best := contest.best_trial(trials[peer])))[:2]
    trials["fastopt"] = contest.trials(fastopt_entry, None)
    runners = [(fastopt_entry, contest.best_trial(trials["fastopt"])[1]), (fastopt_entry, contest.job.accuracy)]
    runners += [(entries[peer], tol) for (_, tol), peer in finishers]
    ours, certified, *theirs = contest.final(runners, arguments.rounds)
    names = [peer for _, peer in finishers]
    seconds, peer = min(zip(theirs, names, strict=True), default=(arguments.limit, "none within the limit"))
    size = "{:,} × {:,}".format(*contest.job.data[0].shape)
    print(
        f"| {name} | {size} | {ours:.3f} | {certified:.3f} | {peer} | {seconds:.3f} | {seconds / ours:.1f} |",
        flush=True,
    )
    return seconds / ours, trials


def plot(trials_by_workload, file):
    from matplotlib.figure import Figure

    n_rows = math.ceil(len(trials_by_workload) / 3)
    figure, lines = Figure((12, 1 + 2.3 * n_rows), layout="constrained"), {}
    colours = {"fastopt": "black"}
    for k, (name, trials) in enumerate(trials_by_workload.items()):
        axes = figure.add_subplot(n_rows, 3, k + 1, title=name, xscale="log", yscale="log", ylim=(1e-8, 1))
        axes.axhline(WORKLOADS[name].accuracy, color="grey", linestyle=":")
        for entry, points in trials.items():
            library = entry.split()[0].strip(",").replace("Snap", "Snap ML")
            _, seconds, errors = zip(*sorted(points, reverse=True), strict=True)
            style = {"color": colours.setdefault(library, f"C{len(colours) - 1}"), "marker": "."}
            (lines[library],) = axes.plot(seconds, errors, linewidth=2.5 if entry == "fastopt" else 1, **style)
        axes.tick_params(which="minor", labelbottom=False)
    figure.supxlabel("seconds")
    figure.supylabel("relative error in the objective")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines))
    figure.savefig(file, dpi=80)


def plot_ratios(ratios, file):
    from matplotlib.figure import Figure

    figure, names = Figure((7, 0.8 + 0.22 * len(ratios)), layout="constrained"), sorted(ratios, key=ratios.get)
    axes = figure.add_subplot(xscale="log", xlabel="the fastest peer's time over fastopt's, at equal accuracy")
    bars = axes.barh(names, [ratios[name] - 1 for name in names], left=1)
    axes.bar_label(bars, [f"{ratios[name]:.1f}" for name in names], padding=3)
    axes.axvline(2, color="grey", linestyle=":")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20], map(str, ticks))
    axes.minorticks_off()
    axes.margins(x=0.1, y=0.02)
    figure.savefig(file, dpi=100)


def main():
    everything = [*WORKLOADS, *OTHERS]
    parser = argparse.ArgumentParser("python -m asv_benches.compare", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of: {', '.join(everything)}")
    parser.add_argument("--rematch", action="store_true", help="time only the peers that led the last survey")
    parser.add_argument("--limit", type=float, default=20, help="the most seconds for one run of a peer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", default=FOLDER / "error-against-time.png")
    arguments = parser.parse_args()
    if unknown := set(names := arguments.names or everything) - set(everything):
        parser.error(f"no such comparison: {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    FOLDER.mkdir(parents=True, exist_ok=True)

    if large := [name for name in names if name in WORKLOADS]:
        print("| Problem | Size | fastopt (s) | Certified (s) | Fastest peer | Peer (s) | Ratio |")
        print("|---|--:|--:|--:|---|--:|--:|", flush=True)
        entries = peers.entries(len(os.sched_getaffinity(0)))
        ratios, trials = zip(*(compare(name, entries, arguments) for name in large), strict=True)
        plot(dict(zip(large, trials, strict=True)), arguments.plot)
        plot_ratios(dict(zip(large, ratios, strict=True)), bars := Path(arguments.plot).with_name("ratios.png"))
        print(f"\nGeometric mean {statistics.geometric_mean(ratios):.1f}. See {arguments.plot} and {bars}.\n")
    if others := [OTHERS[name] for name in names if name in OTHERS]:
        print("| Job | fastopt (ms) | Peer | Peer (ms) | Ratio |\n|---|--:|---|--:|--:|")
        for name, ours, peer, theirs in (row for rows in others for row in rows()):
            print(f"| {name} | {1000 * ours:,.2f} | {peer} | {1000 * theirs:,.2f} | {theirs / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
