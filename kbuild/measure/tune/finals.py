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

MAX_FINALISTS = 6
_FINALIST_RATIO = 1.1  # a finalist's screening time is within this factor of the best
# To replace a preferred candidate, another must gain twice the noise, clamped to this range.
_MIN_GAIN = 0.005
_MAX_NEEDED_GAIN = 0.01


def _finalists(search: Search, preferred: Sequence[Candidate]) -> list[Candidate]:
    """Return the preferred candidates that have a time, and then the fastest few of the rest."""
    timed = [(each.us, each) for each in search.candidates if each.us]
    timed.sort(key=lambda pair: pair[0])
    fastest = [each for us, each in timed[:MAX_FINALISTS] if us <= _FINALIST_RATIO * timed[0][0]]
    return list({id(each): each for each in (*preferred, *fastest) if each.us}.values())


def _best(finalists: Sequence[Candidate], preferred: Sequence[Candidate]) -> Candidate:
    """Return the fastest finalist, or the first preferred one that is nearly as fast."""
    fastest = min(finalists, key=lambda each: each.final.median_us if each.final else math.inf)
    assert fastest.final
    for candidate in preferred:
        if candidate.final:
            noise = math.hypot(candidate.final.noise, fastest.final.noise)
            margin = max(_MIN_GAIN, min(2 * noise, _MAX_NEEDED_GAIN))
            if candidate.final.median_us <= (1 + margin) * fastest.final.median_us:
                return candidate
    return fastest


def choose_winner(
    search: Search,
    runner: CandidateRunner,
    preferred: Sequence[Candidate],
    check_cases: Callable[[Program], None],
) -> Candidate | None:
    """Return a winner that this run has verified at the timed shape and on the recipe's cases.

    `preferred` has the lock's entry and then the default, which win a near tie in that order.
    A finalist that fails a check is excluded, and the finalists are then chosen and timed again.
    """

    def passes(candidate: Candidate, check: Callable[[Program], object]) -> bool:
        assert candidate.program
        try:
            with runner.in_use():
                check(candidate.program)
        except (CheckFailed, WorkerDied) as error:
            search.exclude(candidate, error)
        return candidate.us is not None

    while finalists := _finalists(search, preferred):
        runner.set_up()
        if not all(passes(each, runner.verify) for each in finalists if each.is_recalled):
            continue
        try:
            timings = runner.time_in_turns([each.program for each in finalists if each.program])
        except CheckFailed:
            # One of them fails only now and then. Time each alone, to find which.
            if all(
                passes(each, lambda program: runner.time_in_turns([program])) for each in finalists
            ):
                raise
            continue
        for candidate in search.candidates:
            candidate.final = None
        for candidate, timing in zip(finalists, timings, strict=True):
            candidate.final = timing
        winner = _best(finalists, preferred)
        if passes(winner, check_cases):
            return winner
    return None
