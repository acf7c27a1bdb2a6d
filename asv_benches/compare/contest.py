"""Find the fastest peer on a workload, and time fastopt beside it."""

import math
import multiprocessing.connection
import os
import statistics
import time

import fastopt as fo

_PREPARATION_SECONDS = 300


def fastopt_entry(job):
    """Unlike a peer, it is timed from the CSR matrix, and so pays for checking and preparing it."""

    def fit(tol):
        result = fo.solve(job.problem(), tol=tol)
        return result.coef, result.intercept

    return fit


def stopwatch(function, *args):
    time.sleep(0.05)  # the last contestant's threads may still be spinning
    began = time.perf_counter()
    output = function(*args)
    return time.perf_counter() - began, output


def _from_child(produce, patience):
    """What a generator yields in a forked process, until an item after the first takes too long."""
    ours, theirs = multiprocessing.Pipe()

    def relay():
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # some peers print from C
        for item in produce():
            theirs.send(item)
        theirs.send(None)

    child = multiprocessing.get_context("fork").Process(target=relay)
    child.start()
    items = []
    while ours in multiprocessing.connection.wait([ours, child.sentinel], patience if items else _PREPARATION_SECONDS):
        if (item := ours.recv()) is None:
            break
        items.append(item)
    child.kill()
    child.join()
    return items


class Contest:
    def __init__(self, job):
        self.job, self._reference = job, fo.solve(job.problem(), tol=job.accuracy / 1000)

    def _error(self, model):
        value, reference = self.job.objective(*model), self._reference
        if value < (reference.objective - reference.gap) * (1 - 1e-10):
            raise AssertionError(f"the objective {value} disproves the certificate of {reference}")
        return value / reference.objective - 1

    def trials(self, entry, patience):
        """(tol, seconds, error) at falling tolerances, closing in on the loosest that solves the problem."""

        def attempt(fit, tol):
            seconds, model = stopwatch(fit, tol)
            return tol, seconds, self._error(model)

        def produce():
            if (fit := entry(self.job)) is None:
                return
            yield "ready"
            errors = []
            for exponent in range(-1, 14):
                yield (trial := attempt(fit, tol := 10.0**-exponent))
                errors.append(trial[2])
                if errors[-1] <= self.job.accuracy:
                    break
                if exponent > 4 and errors[-1] > 0.9 * errors[-3]:  # it converges to something else
                    return
            for factor in (10**0.5, 10**0.25, 10**0.125):
                yield (trial := attempt(fit, tol * factor))
                tol = trial[0] if trial[2] <= self.job.accuracy else tol

        return _from_child(produce, patience)[1:]

    def best_trial(self, trials):
        """The (seconds, tol) of the quickest trial that solved the problem, or None."""
        return min(((seconds, tol) for tol, seconds, error in trials if error <= self.job.accuracy), default=None)

    def survey(self, entries, limit):
        """Every entry's trials. None may run much longer than the best; patience grows until one finishes."""
        patience, best = 0.5 + 12 * stopwatch(fastopt_entry(self.job), self.job.accuracy)[0], math.inf
        while True:
            found = {}
            for name, entry in entries.items():
                found[name] = self.trials(entry, min(patience, limit, 1.5 * best + 0.3))
                best = min(best, (self.best_trial(found[name]) or [best])[0])
            if best < patience / 1.5 or patience >= limit:
                return {name: trials for name, trials in found.items() if trials}
            patience *= 4

    def final(self, runners, rounds):
        """The median seconds of each (entry, tol), taking turns in one process."""

        def produce():
            fits = [(entry(self.job), tol) for entry, tol in runners]
            for _ in range(rounds + 1):
                yield [stopwatch(fit, tol)[0] for fit, tol in fits]

        return [statistics.median(times) for times in zip(*_from_child(produce, None)[1:], strict=True)]
