"""Find the draft whose runs are best explained, by trying one change to it after another."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping

from kbuild.base.errors import KbuildError
from kbuild.deliver.adopt import conditions, indices, strides, windows
from kbuild.deliver.adopt.accesses import Access
from kbuild.deliver.adopt.draft import Draft
from kbuild.deliver.adopt.measurements import Measurements
from kbuild.deliver.adopt.runner import DraftRunner
from kbuild.device.protocol import KernelFault

# Each of these yields changed copies of a measured draft. A change with strong evidence is kept
# unless it explains the runs worse, and any other only if it explains them better.
_CHANGES: tuple[tuple[Callable[[Measurements], Iterator[Draft]], bool], ...] = (
    (conditions.tie_count_of_threads, True),
    (conditions.factor_count, True),
    (strides.make_dense, True),
    (conditions.require_what_runs, True),
    (indices.as_offsets, True),
    (indices.as_the_text_suggests, True),
    (indices.tie_to_known_axes, True),
    (conditions.tie_unused_sizes, True),
    (strides.tie_described_axes, True),
    (indices.as_segments, False),
    (indices.with_other_contents, False),
    (conditions.require_groups, True),
    (indices.tie_coordinates, False),
    (indices.tie_to_other_values, False),
    (conditions.require_whole_quotients, False),
    (conditions.require_limits, False),
    (conditions.require_multiples, False),
    (windows.require_windows, False),
    (windows.require_boxes, False),
    (strides.make_unnamed_dense, False),
    (conditions.require_relations, False),
    (conditions.tie_free_inputs, False),
    (indices.tie_to_idle_count, True),
)
_MOST_GUESSES = 12  # of data for a kernel that always faults
# No more changes are tried after this much work. It is counted and not timed, so that a draft does
# not depend on the machine's speed.
_MOST_RUNS = 600
_MOST_INSTRUCTIONS = 2_000_000_000


def best_measurements(
    draft: Draft, accesses: Mapping[str, Access], runner: DraftRunner
) -> Measurements:
    seen = _first_measurements(indices.with_ranges(draft, accesses), accesses, runner)
    tried: list[Draft] = []

    def is_spent() -> bool:
        return runner.measured > _MOST_RUNS or runner.instructions > _MOST_INSTRUCTIONS

    while better := _improve(seen, tried, is_spent):
        seen = better
    return seen


def _first_measurements(
    draft: Draft, accesses: Mapping[str, Access], runner: DraftRunner
) -> Measurements:
    """If the kernel faults at every size, try other contents for its indices."""
    seen = Measurements(draft, accesses, runner)
    try:
        seen.measure_all()
    except KernelFault:
        for other in map(seen.of, itertools.islice(indices.blind_guesses(seen), _MOST_GUESSES)):
            with contextlib.suppress(KbuildError):
                other.measure_all()
                return other
        raise
    return seen


def _improve(
    seen: Measurements, tried: list[Draft], is_spent: Callable[[], bool]
) -> Measurements | None:
    for changes, has_evidence in _CHANGES:
        for draft in () if is_spent() else changes(seen):
            if is_spent():
                return None
            if draft in tried:
                continue
            tried.append(draft)
            with contextlib.suppress(KbuildError):
                other = seen.of(draft)
                other.measure_all()
                if other.score > seen.score or (has_evidence and other.score == seen.score):
                    return other
    return None
