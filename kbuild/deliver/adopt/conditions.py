"""Changes to a draft that narrow it to the values that its kernel seems to be meant for."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator

from kbuild.base.errors import KbuildError, listed
from kbuild.deliver.adopt.draft import Draft, DraftArgument, Input, Numbers, multiplied
from kbuild.deliver.adopt.fitting import fit_exactly
from kbuild.deliver.adopt.measurements import Measurements, Run
from kbuild.deliver.adopt.terms import factors_of_text, parsed

_MULTIPLES = {1: (32, 256), 2: (32, 128), 3: (8, 32), 4: (8,)}  # by the number of inputs
_STEPS = tuple(2**n for n in range(1, 11))
_MOST_RELATIONS = 6  # that are tried for one buffer
_MOST_TIES = 3  # that are tried for one input
_VECTOR_WIDTHS = (4, 8, 16)
_LEAST_SHARE = 0.75  # of an input's growth that an extent follows, if the input is one of its axes
_LIMITS = (32, 64, 128, 256, 512, 1024)


def require(draft: Draft, condition: str, reason: str) -> None:
    draft.require.append(condition)
    draft.notes.append(
        f"the kernel {reason}, so the draft requires {condition}."
        " If it is meant for other sizes, that is a bug"
    )


def _require_multiple(draft: Draft, name: str, multiple: int, reason: str) -> None:
    """This replaces a smaller multiple, and does nothing if the draft has one as large."""
    pattern = re.compile(rf"{re.escape(name)} % (\d+) == 0")
    old = {each: int(match[1]) for each in draft.require if (match := pattern.fullmatch(each))}
    is_range = name in draft.inputs and draft.inputs[name].is_range  # It may yet be dropped.
    if is_range or any(each % multiple == 0 for each in (1, *old.values())):
        return
    for condition in (each for each in old if multiple % old[each] == 0):
        _drop(draft, condition)
    require(draft, f"{name} % {multiple} == 0", reason)


def drop_multiples(draft: Draft, name: str) -> None:
    """Remove the conditions that the runs called for while a value was free."""
    for condition in [each for each in draft.require if each.startswith(f"{name} % ")]:
        if any(f"requires {condition}." in each for each in draft.notes):
            _drop(draft, condition)


def _drop(draft: Draft, condition: str) -> None:
    draft.require.remove(condition)
    draft.notes = [each for each in draft.notes if f"requires {condition}." not in each]


def _if_changed(seen: Measurements, draft: Draft) -> Iterator[Draft]:
    if draft.require != seen.draft.require:
        yield draft


def require_what_runs(seen: Measurements) -> Iterator[Draft]:
    """Some sizes fault whatever the buffers' sizes, as when they misalign a vector."""
    draft, base = seen.draft.copy(), seen.runs[0].numbers

    def runs_with(name: str, value: int) -> bool:
        with contextlib.suppress(KbuildError):
            return bool(seen.measure({**base, name: value}))
        return False

    for name, faulty in seen.faulty_values().items():
        # Odd multiples of each power of two are tried, near the largest value that faulted.
        steps = (step for step in _STEPS if all(each % step for each in faulty))
        step = next((n for n in steps if runs_with(name, (max(faulty) // n | 1) * n)), None)
        if step:
            _require_multiple(draft, name, step, f"faults unless `{name}` is round")
        elif all(run.numbers[name] < min(faulty) for run in seen.runs):
            limits = (each for each in reversed(_STEPS) if base[name] <= each < min(faulty))
            limit = next((each for each in limits if runs_with(name, each)), None)
            if limit and not draft.inputs[name].is_range and not runs_with(name, limit + 1):
                require(draft, f"{name} <= {limit}", f"faults if `{name}` is above {limit}")
    return _if_changed(seen, draft)


def require_groups(seen: Measurements) -> Iterator[Draft]:
    draft = seen.draft.copy()
    for buffer in seen.buffers:
        is_known = seen.has_host_sizes(buffer) and buffer not in seen.unexplained
        fit = None if is_known else seen.fit(buffer)
        if fit and (groups := fit.whole_groups()):
            reason = f"touches `{buffer.name}` in whole groups of {groups[1]}"
            _require_multiple(draft, *groups, reason)
    return _if_changed(seen, draft)


def factor_count(seen: Measurements) -> Iterator[Draft]:
    """A count of threads that the kernel divides into axes is the product of those axes."""
    draft, sampler = seen.draft.copy(), seen.sampler
    in_grid = set().union(*(parsed(each).names for each in draft.launch["grid"]))
    counts = [n for n in in_grid if sampler.is_size(n) or n in draft.lets]
    counts = [name for name in counts if sampler.inputs_of(name)]
    if in_grid & set(draft.divisors):  # The host has multiplied the axes itself.
        return
    if len(counts) != 1 or all(seen.is_plain(each) for each in seen.buffers if seen.touching(each)):
        return
    if counts[0] in draft.lets and not seen.unexplained:  # The host's own formula will do.
        return
    divisors = [each for each in draft.divisors if not sampler.depends_on(each, counts[0])]
    divisors = [each for each in divisors if any(map(sampler.is_size, sampler.inputs_of(each)))]
    if set(divisors) <= set(
        factors_of_text(draft.lets.get(counts[0], "1"))
    ):  # The host's has them.
        return
    note = f"`{counts[0]}` is taken to be a multiple of {listed(divisors)}"
    if divisors and note not in draft.notes:
        # A kernel may be given the length of the outermost axis, and have no use for it.
        used = {*divisors, counts[0]}.union(*map(seen.influences, seen.buffers))
        unused = [n for n in draft.unmentioned if sampler.is_size(n) and n not in used]
        unused = [n for n in unused if not sampler.is_stride(n)]
        outer = unused[0] if len(unused) == 1 else draft.new_name("batch")
        draft.inputs.setdefault(outer, Input())
        draft.define(counts[0], multiplied([outer, *reversed(divisors)]))
        draft.notes.append(note)
        yield draft


def tie_unused_sizes(seen: Measurements) -> Iterator[Draft]:
    """The host may have a length for a buffer that the kernel ignores, and goes by another one."""
    for buffer in seen.buffers:
        fit = None if seen.has_host_sizes(buffer) else seen.fit(buffer)
        if not fit or not buffer.host_sizes:
            continue
        unused = seen.only_in_host_sizes(buffer, fit.sizes())
        others = [n for n in fit.sizes() if n not in buffer.host_sizes and not n.isdecimal()]
        if len(unused) == len(others) == 1 and unused <= set(buffer.host_sizes):
            (name,) = unused
            if not any(name in seen.influences(each) for each in seen.buffers):
                draft = seen.draft.copy()
                draft.define(name, others[0])
                yield draft


def tie_count_of_threads(seen: Measurements) -> Iterator[Draft]:
    """The host may take its count of threads from elsewhere than the kernel takes its bound."""
    draft, bound = seen.draft, seen.draft.thread_bound
    count = re.fullmatch(r"cdiv\((\w+), \w+\)", draft.launch["grid"][0])
    if not count or not bound or count[1] not in draft.inputs or count[1] in draft.given_names:
        return
    of_bound = seen.sampler.inputs_of(bound)
    if of_bound and of_bound.isdisjoint(seen.sampler.inputs_of_launch()):
        other = draft.copy()
        other.define(count[1], bound)
        other.notes.append(f"`{count[1]}` is taken to equal `{bound}`")
        yield other


def tie_free_inputs(seen: Measurements) -> Iterator[Draft]:
    """A size that only shapes the launch may have to equal one that the kernel is given."""
    draft = seen.draft
    given = [n for n in (*draft.inputs, *draft.lets) if n in draft.given_names]
    given = [n for n in given if any(map(seen.sampler.is_size, seen.sampler.inputs_of(n)))]
    for buffer in seen.unsized:
        influences = seen.influences(buffer)
        for name in sizes_that_change(seen, buffer):
            if name in given or any(name in seen.sampler.inputs_of(n) for n in draft.divisors):
                continue
            values = (n for n in given if seen.sampler.inputs_of(n) & influences)
            values = (n for n in values if not seen.sampler.depends_on(n, name))
            for value in sorted(values, key=lambda each: each in draft.divisors)[:_MOST_TIES]:
                other = draft.copy()
                other.define(name, value)
                other.notes.append(f"`{name}` is taken to equal `{value}`")
                yield other


def require_limits(seen: Measurements) -> Iterator[Draft]:
    """A kernel may cover a dimension only up to a limit, such as the size of its block."""
    for buffer in seen.unexplained:
        for name, limit in itertools.product(sizes_that_change(seen, buffer), _LIMITS):
            clamped = [
                Run({**run.numbers, name: min(run.numbers[name], limit)}, run.extents)
                for run in seen.touching(buffer)
            ]
            inputs = seen.series(seen.draft.inputs, clamped)
            is_new = any(run.numbers[name] > limit for run in seen.runs)
            if is_new and fit_exactly(seen.sizes_of(buffer), inputs, {}, is_plain=True):
                draft = seen.draft.copy()
                require(draft, f"{name} <= {limit}", f"covers `{name}` only up to {limit}")
                yield draft


def require_whole_quotients(seen: Measurements) -> Iterator[Draft]:
    """A kernel that divides several of its sizes by others may need no remainder in any."""
    draft = seen.draft.copy()
    quotients = (re.fullmatch(r"(\w+) // (\w+)", each) for each in seen.draft.local_sizes)
    for dividend, divisor in dict.fromkeys(each.groups() for each in quotients if each):
        condition = f"{dividend} % {divisor} == 0"
        if seen.unexplained and seen.sampler.inputs_of(dividend) and condition not in draft.require:
            require(draft, condition, f"divides `{dividend}` by `{divisor}`")
    return _if_changed(seen, draft)


def require_relations(seen: Measurements) -> Iterator[Draft]:
    """When nothing else gives a buffer a size, try the usual conditions on what it depends on."""
    for buffer in seen.unsized[:2]:
        names = sizes_that_change(seen, buffer)
        pairs = list(itertools.permutations(names, 2))
        divided = {*seen.draft.lets.values(), *seen.draft.local_sizes}
        conditions = [f"{a} % {b} == 0" for a, b in pairs if f"{a} // {b}" in str(divided)]
        # A kernel that touches less as a value grows probably divides by it.
        for name in (each for each in names if _shrinks_with(seen, buffer, each)):
            conditions += (f"{name} % {multiple} == 0" for multiple in _VECTOR_WIDTHS)
        # An axis that lies inside another adds to the extent, and does not multiply it.
        inner = [name for name in names if only_adds(seen, buffer, name)]
        for first, second in itertools.combinations(inner, 2):  # a window, and where it starts
            conditions += (f"{first} + {second} <= {n}" for n in names if n not in (first, second))
        conditions += (f"{a} {less} {b}" for less in ("<=", "<") for a, b in pairs if a in inner)
        new = [each for each in conditions if each not in seen.draft.require]
        for condition in new[:_MOST_RELATIONS]:
            draft = seen.draft.copy()
            require(draft, condition, f"gives `{buffer.name}` no regular shape otherwise")
            other = seen.of(draft)
            with contextlib.suppress(KbuildError):
                other.measure_all()
                if other.touching(buffer) and buffer not in other.unsized:
                    yield draft


def _growth(seen: Measurements, buffer: DraftArgument, name: str) -> tuple[float, float]:
    """Return the factors by which an input and an extent grew, in the run that changed it most."""
    base, *others = seen.runs
    alone = (run for run in others if {**run.numbers, name: base.numbers[name]} == base.numbers)
    far = max(alone, key=lambda run: run.numbers[name], default=base)
    extent = far.extents[buffer.name].size / max(base.extents[buffer.name].size, 1)
    return far.numbers[name] / max(base.numbers[name], 1), extent


def _shrinks_with(seen: Measurements, buffer: DraftArgument, name: str) -> bool:
    return _growth(seen, buffer, name)[1] < 1


def only_adds(seen: Measurements, buffer: DraftArgument, name: str) -> bool:
    of_input, of_extent = _growth(seen, buffer, name)
    return 1 < of_extent < _LEAST_SHARE * of_input


def sizes_that_change(seen: Measurements, buffer: DraftArgument) -> list[str]:
    names = filter(seen.sampler.is_size, seen.influences(buffer))
    return sorted(name for name in names if not seen.draft.inputs[name].is_range)


def require_multiples(seen: Measurements) -> Iterator[Draft]:
    """A kernel with no check at a tile's edge makes sense only for round sizes."""
    for buffer in seen.unexplained:
        names = sizes_that_change(seen, buffer)
        for rounded in [*([name] for name in names), *([names] if names[1:] else [])]:
            for multiple in _MULTIPLES.get(len(rounded), ()):
                numbers = {**seen.runs[0].numbers, **dict.fromkeys(rounded, multiple)}
                if sizes := _sizes_at_round_numbers(seen, buffer, numbers, names, rounded):
                    draft = seen.draft.copy()
                    for name in rounded:
                        least = _least_multiple(seen, buffer, sizes, numbers, name)
                        _require_multiple(
                            draft, name, least, f"covers `{name}` in steps of {least}"
                        )
                    yield from _if_changed(seen, draft)
                    break


def _sizes_at_round_numbers(
    seen: Measurements,
    buffer: DraftArgument,
    numbers: Numbers,
    names: list[str],
    rounded: list[str],
) -> list[str]:
    """Return the sizes that a buffer has if the `rounded` inputs are round, or nothing."""
    changes = [{}, *({name: times * numbers[name]} for name in rounded for times in (2, 3))]
    changes += ({name: numbers[name] + 1} for name in names if name not in rounded)
    with contextlib.suppress(KbuildError):
        drawn = (seen.sampler.repaired({**numbers, **each}) for each in changes)
        runs = [seen.measure(each) for each in drawn if each]
        if runs and seen.has_host_sizes(buffer):
            return buffer.host_sizes if seen.stays_in_host_sizes(buffer, runs) else []
        sizes = tuple(run.extents[buffer.name].size for run in runs)
        fit = fit_exactly(sizes, seen.series(names, runs), {}, is_plain=True)
        if fit and set(rounded) <= set(fit.sizes()):
            return fit.sizes()
    return []


def _least_multiple(
    seen: Measurements, buffer: DraftArgument, sizes: list[str], numbers: Numbers, name: str
) -> int:
    least = numbers[name]
    with contextlib.suppress(KbuildError):
        while least > 1:
            # Each is an odd multiple of the next smaller step.
            for value in (least // 2, 3 * least // 2, 2 * numbers[name] + least // 2):
                run = seen.measure({**numbers, name: value})
                spare = seen.sampler.size(sizes, run.numbers) - run.extents[buffer.name].size
                if spare < 0 or (spare > 0 and not seen.has_host_sizes(buffer)):
                    return least
            least //= 2
    return least
