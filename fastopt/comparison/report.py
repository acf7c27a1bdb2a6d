"""What a comparison found, as a table, a plot and JSON."""

import contextlib
import dataclasses
import html
import math
import platform
import re
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import scipy

import fastopt
from fastopt.data.on_disk import memory_limit
from fastopt.files.atomic import FilePath, replacing
from fastopt.files.json_text import to_json
from fastopt.jit import Floats
from fastopt.threads import Threads


class Trace(NamedTuple):
    """One run. `ending` is "reached", or why it stopped short. Passes that were not reported are NaN."""

    seed: int
    ending: str
    seconds: Floats
    passes: Floats
    objective: Floats


class Entry(NamedTuple):
    """What one solver took to reach one accuracy. The medians count a run that never did as infinite."""

    solver: str
    accuracy: float
    seconds: float
    passes: float
    fastest: float
    slowest: float
    n_reached: int


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """`traces[label]` holds a solver's runs. An error is (objective − `optimum`) / `scale`."""

    problem: str
    accuracies: tuple[float, ...]
    optimum: float
    scale: float
    traces: dict[str, list[Trace]]
    environment: dict[str, Any]

    def errors(self, trace: Trace) -> Floats:
        return (trace.objective - self.optimum) / self.scale

    @property
    def table(self) -> list[Entry]:
        return [self._entry(label, accuracy) for label in self.traces for accuracy in self.accuracies]

    def _entry(self, label: str, accuracy: float) -> Entry:
        costs = np.full((len(self.traces[label]), 2), math.inf)
        for k, trace in enumerate(self.traces[label]):
            for first in np.flatnonzero(self.errors(trace) <= accuracy)[:1]:
                costs[k] = trace.seconds[first], trace.passes[first]
        seconds, passes = np.median(costs, axis=0).tolist()
        fastest, slowest = float(costs[:, 0].min()), float(costs[:, 0].max())
        return Entry(label, accuracy, seconds, passes, fastest, slowest, int(np.isfinite(costs[:, 0]).sum()))

    def _cells(self) -> list[list[str]]:
        heads = [f"{unit} to {level:.2g}" for level in self.accuracies for unit in ("seconds", "passes")]
        rows = [["solver", *heads, "stopped short"]]
        for label, runs in self.traces.items():
            costs = [cost for level in self.accuracies for cost in self._entry(label, level)[2:4]]
            short = [run.ending for run in runs if run.ending != "reached"]
            note = f"{len(short)} of {len(runs)}: {', '.join(sorted(set(short)))}" if short else ""
            shown = (f"{cost:.{3 if cost < 999 else 9}g}" if math.isfinite(cost) else "-" for cost in costs)
            rows.append([label if label.isprintable() else repr(label), *shown, note])
        return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]

    def __repr__(self) -> str:
        rows = self._cells()
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in rows)

    def _repr_html_(self) -> str:
        rows = ("".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in self._cells())
        return f'<table class="tex2jax_ignore mathjax_ignore"><tr>{"</tr><tr>".join(rows)}</tr></table>'

    def to_json(self, path: FilePath | None = None) -> str:
        """Everything, with the versions and the hardware. It is also written to `path`, if there is one."""
        content = {name: getattr(self, name) for name in ("problem", "accuracies", "optimum", "scale", "environment")}
        content["table"] = [entry._asdict() for entry in self.table]
        content["traces"] = {label: [run._asdict() for run in runs] for label, runs in self.traces.items()}
        text = to_json(content)
        if path is not None:
            with replacing(path) as file:
                file.write(f"{text}\n".encode())
        return text

    def plot(self, axes: Any = None) -> Any:
        """Draw each run's error against time and against passes. Return the pair of Matplotlib axes."""
        if axes is None:
            import matplotlib.pyplot as plt

            axes = plt.subplots(1, 2, sharey=True, figsize=(10, 4), layout="constrained")[1]
        floor, handles = self.accuracies[-1] / 10, []
        for axis, cost in zip(axes, ("seconds", "passes"), strict=True):
            for k, runs in enumerate(self.traces.values()):
                style = {"color": f"C{k}", "linestyle": ("-", "--", ":")[k // 10 % 3], "linewidth": 1, "alpha": 0.8}
                for run in runs:
                    marker = "." if run.seconds.size < 50 else None
                    (line,) = axis.plot(getattr(run, cost), np.maximum(self.errors(run), floor), marker=marker, **style)
                handles.append(line)
            ends = [end for runs in self.traces.values() for run in runs if (end := getattr(run, cost)[-1]) > 0]
            if ends and max(ends) > 30 * min(ends):  # or the fastest would vanish against the axis
                axis.set_xscale("symlog", linthresh=10 ** math.floor(math.log10(min(ends))))
            axis.set(xlabel=cost, yscale="log", xlim=0)
            axis.grid(alpha=0.3)
        axes[0].set_ylabel("relative error in the objective")
        legend = axes[0].legend(handles[: len(self.traces)], ["label"] * len(self.traces))
        for text, label in zip(legend.get_texts(), self.traces, strict=True):  # as typed, whatever it starts with
            text.set(text=label, parse_math=False, usetex=False)
        return axes


def environment(n_threads: int | None) -> dict[str, Any]:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    versions = {library.__name__: library.__version__ for library in (fastopt, numba, np, scipy)}
    return {
        "versions": {"python": platform.python_version(), **versions},
        "system": platform.platform(),
        "processor": processor,
        "cores": Threads.of(None).lanes,
        "threads": Threads.of(n_threads).limit,
        "memory_bytes": memory_limit(),
    }
