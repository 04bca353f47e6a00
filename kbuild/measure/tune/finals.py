"""The second half of a search: time the best few in turns, and verify the one that wins."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from kbuild.base.errors import CheckFailed
from kbuild.base.worker import WorkerDied
from kbuild.device.program import Program
from kbuild.measure.tune.result import Candidate
from kbuild.measure.tune.runner import CandidateRunner
from kbuild.measure.tune.search import Search

MOST_FINALISTS = 6
_WITHIN = 1.1  # of the best brief time
_LEAST_GAIN = 0.005  # under this, the lock's entry stays, or else the default


def _finalists(search: Search, favoured: Sequence[Candidate]) -> list[Candidate]:
    timed = sorted((c for c in search.candidates if c.us), key=lambda c: c.us or 0)
    close = [c for c in timed[:MOST_FINALISTS] if (c.us or 0) <= _WITHIN * (timed[0].us or 0)]
    return list({id(c): c for c in (*favoured, *close) if c.us}.values())


def _ranked(finalists: Sequence[Candidate], favoured: Sequence[Candidate]) -> list[Candidate]:
    ranked = sorted(finalists, key=lambda c: c.final.median_us if c.final else math.inf)
    best = ranked[0].final
    for candidate in favoured:
        if best and (own := candidate.final):
            margin = max(_LEAST_GAIN, min(2 * math.hypot(own.noise, best.noise), 0.01))
            if own.median_us <= (1 + margin) * best.median_us:
                return [candidate, *(other for other in ranked if other is not candidate)]
    return ranked


def decide(
    search: Search,
    stand: CandidateRunner,
    favoured: Sequence[Candidate],
    check_cases: Callable[[Program], None],
) -> Candidate | None:
    """The winner, verified in this run at the timed shape and on the recipe's cases."""

    def passes(candidate: Candidate, test: Callable[[Program], object]) -> bool:
        assert candidate.program
        try:
            with stand.in_use():
                test(candidate.program)
        except (CheckFailed, WorkerDied) as error:
            search.exclude(candidate, error)
        return candidate.us is not None

    while finalists := _finalists(search, favoured):
        stand.set_up()
        if not all(passes(c, stand.verify) for c in finalists if c.is_recalled):
            continue
        try:
            timings = stand.race([c.program for c in finalists if c.program])
        except CheckFailed:  # one of them fails only now and then, so each races alone
            if all(passes(c, lambda program: stand.race([program])) for c in finalists):
                raise
            continue
        for candidate in search.candidates:
            candidate.final = None
        for candidate, timing in zip(finalists, timings, strict=True):
            candidate.final = timing
        if passes(winner := _ranked(finalists, favoured)[0], check_cases):
            return winner
    return None
