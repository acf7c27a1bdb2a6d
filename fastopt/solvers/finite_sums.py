"""SVRG, SAGA and SAG on a user's finite sum: the walk of SGD, along estimates whose variance is reduced."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastopt.jit import Floats, Integers
from fastopt.oracles import Terms, add_term, add_to, clear
from fastopt.penalties.protocol import feasible
from fastopt.solvers.base import BaseRun, FunctionContext
from fastopt.solvers.sampling import term_sampler
from fastopt.solvers.stochastic.walk import Proximal, Walk
from fastopt.vectors import dot

_PROBED_TERMS = 50
_MAX_BACKOFFS = 30


class _AgainstSnapshot(NamedTuple):
    terms: Terms
    snapshot: Floats
    mean: Floats

    def estimate(self, x: Floats, batch: Integers, out: Floats) -> None:
        for i in batch:
            add_term(self.terms, x, i, self.terms.gains[i] / batch.size, out)
            add_term(self.terms, self.snapshot, i, -self.terms.gains[i] / batch.size, out)
        add_to(out, 1.0, self.mean)


class _AgainstTable(NamedTuple):
    terms: Terms
    table: Floats
    mean: Floats
    biased: bool

    def estimate(self, x: Floats, batch: Integers, out: Floats) -> None:
        i, share = batch[0], 1 / len(self.table)
        gain, stored = share if self.biased else self.terms.gains[i], self.table[i]
        add_to(out, 1.0, self.mean)
        add_to(out, -gain, stored)
        add_to(self.mean, -share, stored)
        clear(stored)
        add_term(self.terms, x, i, 1.0, stored)
        add_to(out, gain, stored)
        add_to(self.mean, share, stored)


def _largest_smoothness(terms: Terms, x: Floats, rng: np.random.Generator) -> float:
    """From differences of gradients near x, in a sample of the terms, by a few steps of the power method each."""
    largest, probe = 0.0, 1e-5 * (math.sqrt(dot(x, x)) or 1.0)
    for i in rng.permutation(terms.gains.size)[:_PROBED_TERMS]:
        change, here = rng.standard_normal(x.size), np.zeros(x.size)
        add_term(terms, x, i, 1.0, here)
        for _ in range(3):
            if not 0 < (length := math.sqrt(dot(change, change))) < math.inf:
                break
            nearby, change = x + change * (probe / length), -here
            add_term(terms, nearby, i, 1.0, change)
        else:
            largest = max(largest, np.nan_to_num(terms.gains[i] * math.sqrt(dot(change, change)) / probe, posinf=0))
    return largest or 1.0


class FiniteSumRun(BaseRun):
    """A default step rests on a guess at the smoothness, which is renewed as the point moves. It halves whenever an
    epoch makes things worse.
    """

    def __init__(self, settings: Any, context: FunctionContext, x: Floats) -> None:
        super().__init__(settings.name)
        self._context, self._settings, n_terms = context, settings, context.target.n_terms
        self._sampler = term_sampler(settings.sampling, n_terms, context.rng, settings.usual_sampling)
        terms = context.oracle._replace(gains=self._sampler.gains)
        self._terms, self._latest = terms, context.assessor.assess(x)
        self._first_objective, self._backoffs, self._epochs = self._latest.objective, 0, 0
        self._probed_objective = self._latest.objective
        self._step = settings.step or self._default_step()
        self._oracle: Any = _AgainstSnapshot(terms, x.copy(), np.zeros(x.size))
        if settings.keeps_table:
            self._oracle = _AgainstTable(terms, np.zeros((n_terms, x.size)), np.zeros(x.size), settings.biased)

    def _default_step(self) -> float:
        smoothness = _largest_smoothness(self._terms, self._latest.x, self._context.rng)
        self._probed_objective = self._latest.objective
        return self._settings.relative_step / smoothness / 2**self._backoffs

    def _epoch(self, x: Floats) -> Floats:
        context, settings, oracle, n_terms = self._context, self._settings, self._oracle, self._context.target.n_terms
        n_steps, batch_size, averaged = settings.epoch_plan(n_terms, context.rng)
        if not settings.keeps_table:
            oracle.snapshot[:], oracle.mean[:] = x, context.assessor.evaluate(x)[1]
            self.passes += 1 + n_steps * batch_size / n_terms
        mover, compiled = Proximal(context.penalty, x.size), context.target.is_compiled
        walk = Walk.at_constant_step(x, mover, self._step, averaged, batch_size, compiled)
        if not walk.advance(oracle, self._sampler.draw(n_steps * batch_size)):
            self.ending = walk.fault()
        self.passes += n_steps * batch_size / n_terms
        return feasible(context.penalty, walk.end(x)) if averaged else walk.end(x)

    def leap(self, most: int, goal: float) -> tuple[int, float]:
        before, reached = self._latest, self._context.assessor.assess(self._epoch(self._latest.x))
        self.ending = self.ending or reached.fault
        rise = reached.objective - before.objective
        overshot = self.ending or not rise <= (self._first_objective - before.objective) / 10 + 1e-12 * abs(
            before.objective
        )
        if overshot and self._settings.step is None and self._backoffs < _MAX_BACKOFFS:
            self._step, self._backoffs, self.ending = self._step / 2, self._backoffs + 1, None
            if self._settings.keeps_table:
                self._oracle.table[:] = self._oracle.mean[:] = 0
        else:
            self._latest, self._epochs = reached, self._epochs + 1
            has_moved = self._epochs.bit_count() == 1 or 0 < reached.objective < self._probed_objective / 2
            if self._settings.step is None and not reached.fault and has_moved:
                self._step = self._default_step()
        return 1, 0.0 if self._latest.fault else min(self._latest.error, 1e100)

    def certificate(self) -> Any:
        return self._latest
