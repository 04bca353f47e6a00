"""Find valid data for the inputs that choose what a kernel accesses.

Each buffer of indices starts with a range of its own, which is an input of the draft. The runs then
show which sizes follow that range, or which other value it has to be.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping

from kbuild.base.errors import KbuildError
from kbuild.deliver.adopt.accesses import Access
from kbuild.deliver.adopt.draft import Draft, DraftArgument, Indices, Input, bracketed, multiplied
from kbuild.deliver.adopt.measurements import LARGEST_RANGE, Measurements

_ALMOST_ONE = 1 - 2**-7  # A fraction with this value reaches the last element. It fits 16 bits.
_OFFSETS = re.compile("(?i)ptr|offset|start|cum|cu_")
_INDICES = re.compile("(?i)ind|idx|perm")
_TOTAL = re.compile("(?i)nnz|total|edges|numel")
_COUNT = re.compile(r"(?i)[a-z]|(n|num)_\w+|num\w+|\w*(size|count|vocab|rows|classes|bins|nodes)")
_MOST_COUNTS = 3  # that are tried as the number of segments
_MOST_ORDERS = 60  # in which ranges are matched with axes
_PRIMES = (5, 7, 3, 11, 2, 13)
_FLOAT_FILLS = (0.5, 0.0, 8.0)  # other values for floats that choose an address or a branch


def with_ranges(draft: Draft, accesses: Mapping[str, Access]) -> Draft:
    draft = draft.copy()
    for name, access in accesses.items():
        buffer = draft.argument(name)
        dtype = draft.dtype_of(buffer)
        if dtype.kind == "float" and access.is_index:
            buffer.fill = _ALMOST_ONE
        if dtype.kind != "int" or (access.is_written and not _may_hold_indices(buffer, access)):
            continue
        is_wide = dtype.size >= 4 or (access.is_index and _INDICES.search(name))
        if is_wide and buffer.lanes == 1 and access.steers:
            _give_range(draft, buffer)
        elif dtype.size < 4 and access.is_index:  # A narrow index may have any value.
            buffer.fill = dtype.limits[1]
    return draft


def _give_range(draft: Draft, buffer: DraftArgument) -> None:
    buffer.indices, buffer.fill = Indices(draft.new_name(f"{buffer.name}_range")), None
    draft.inputs[buffer.indices.limit] = Input(is_range=True)


def _may_hold_indices(buffer: DraftArgument, access: Access) -> bool:
    """A kernel may read indices that it also changes, as a step of a sort does."""
    is_set_by_host = buffer.filling == "zeros" or buffer.initial is not None
    return access.is_read and access.is_index and not (access.is_added_to or is_set_by_host)


def replace_range(draft: Draft, limit: str, value: str) -> None:
    del draft.inputs[limit]

    def replaced(text: str) -> str:
        return value if text == limit else re.sub(rf"\b{limit}\b", bracketed(value), text)

    draft.lets = {name: replaced(each) for name, each in draft.lets.items()}
    for buffer in draft.buffers:
        buffer.host_sizes = [replaced(each) for each in buffer.host_sizes]
    for indices in (each.indices for each in draft.buffers if each.indices):
        indices.limit = replaced(indices.limit)
        indices.offsets = [replaced(each) for each in indices.offsets]


def _with_range(draft: Draft, limit: str, value: str) -> Draft:
    draft = draft.copy()
    replace_range(draft, limit, value)
    return draft


def _open_ranges(draft: Draft) -> list[str]:
    return [name for name, each in draft.inputs.items() if each.is_range]


def _as_offsets(seen: Measurements, buffer: DraftArgument, sizes: list[str]) -> Draft:
    draft = seen.draft.copy()
    assert buffer.indices
    draft.argument(buffer.name).indices = Indices(buffer.indices.limit, sizes)
    return draft


def _plain_indices(seen: Measurements) -> list[DraftArgument]:
    return [each for each in seen.buffers if each.indices and not each.indices.offsets]


def as_offsets(seen: Measurements) -> Iterator[Draft]:
    """A buffer of `rows + 1` indices holds each row's start, as in a CSR matrix."""
    for buffer in _plain_indices(seen):
        fit = seen.fit(buffer)
        if fit and (fit.margin == 1 or any(each.endswith(" + 1") for each in fit.sizes())):
            yield _as_offsets(seen, buffer, fit.sizes())


def as_the_text_suggests(seen: Measurements) -> Iterator[Draft]:
    """Make offsets or lengths of all the buffers that the kernel reads as such.

    Those that it only searches end at its count of threads.
    """
    buffers = [each for each in _plain_indices(seen) if each.segments]
    known = {each.name: each.host_sizes or _known_sizes(seen, each) for each in buffers}
    known = {n: s for n, s in known.items() if len(s) == 1 and seen.sampler.inputs_of(s[0])}
    threads = sorted(seen.sampler.inputs_of(seen.draft.launch["grid"][0]))
    is_any_uncounted = any(
        each.segments == "lengths" and each.name not in known for each in buffers
    )
    for count in _passed_sizes(seen)[:_MOST_COUNTS] if is_any_uncounted else [""]:
        draft, searched = seen.draft.copy(), []
        for buffer in buffers:
            part = "lengths" if buffer.segments == "lengths" else ""
            if buffer.indices and (buffer.name in known or part):
                sizes = known.get(buffer.name, [count])
                draft.argument(buffer.name).indices = Indices(buffer.indices.limit, sizes, part)
                draft.argument(buffer.name).host_sizes = sizes
                if not seen.accesses[buffer.name].is_index:
                    searched.append(buffer.indices.limit)
        for limit in searched if len(threads) == 1 else ():
            if limit in _open_ranges(draft):
                yield _with_range(draft, limit, threads[0])
        if draft != seen.draft:
            yield draft


def _passed_sizes(seen: Measurements) -> list[str]:
    sampler = seen.sampler
    return [n for n in seen.draft.passed if any(map(sampler.is_size, sampler.inputs_of(n)))]


def blind_guesses(seen: Measurements) -> Iterator[Draft]:
    """Give narrow indices a range, and make offsets of others, with no run to go by.

    A kernel that searches them needs their number, and may need them to end at one of its sizes.
    """
    draft = seen.draft.copy()
    for buffer in draft.buffers:
        if buffer.fill and draft.dtype_of(buffer).kind == "int":  # It is narrow.
            _give_range(draft, buffer)
    if draft != seen.draft:
        yield draft
    sizes = _passed_sizes(seen)
    for buffer in sorted(_plain_indices(seen), key=lambda each: not _OFFSETS.search(each.name)):
        assert buffer.indices
        for count in [buffer.host_sizes] if buffer.host_sizes else ([f"{n} + 1"] for n in sizes):
            offsets = _as_offsets(seen, buffer, count)
            ends = sorted(sizes, key=lambda name: not _TOTAL.search(name))
            yield from (_with_range(offsets, buffer.indices.limit, each) for each in ends[:2])
            yield offsets


def _known_sizes(seen: Measurements, buffer: DraftArgument) -> list[str]:
    if seen.has_host_sizes(buffer):
        return buffer.host_sizes
    fit = seen.fit(buffer)
    return fit.sizes() if fit else []


def as_segments(seen: Measurements) -> Iterator[Draft]:
    """Two buffers may hold where each segment starts, and where it ends or how long it is."""
    pairs = itertools.permutations(_plain_indices(seen), 2)
    for first, second in pairs if seen.untouched or not all(map(seen.is_plain, seen.used)) else ():
        sizes = _known_sizes(seen, first)
        is_pair = sizes == _known_sizes(seen, second) and any(map(seen.sampler.inputs_of, sizes))
        if is_pair and seen.accesses[first.name].is_index:
            assert first.indices
            for part in ("ends", "lengths"):
                draft = seen.draft.copy()
                draft.argument(first.name).indices = Indices(first.indices.limit, sizes, "starts")
                draft.argument(second.name).indices = Indices(first.indices.limit, sizes, part)
                yield draft


def with_other_contents(seen: Measurements) -> Iterator[Draft]:
    """A kernel may skip work unless its indices ascend, or a mask is clear, or a float is small."""
    is_sampled = any(seen.is_indexed_by_floats(each) for each in seen.unexplained)
    steering = [each for each in seen.buffers if seen.accesses[each.name].steers]
    floats = [each for each in steering if seen.draft.dtype_of(each).kind == "float"]
    for buffer in steering if seen.untouched else ():
        if buffer in _plain_indices(seen) and (sizes := _known_sizes(seen, buffer)):
            yield _as_offsets(seen, buffer, sizes)
        access = seen.accesses[buffer.name]
        is_checked_index = access.is_compared and not buffer.indices  # It is narrow.
        if buffer not in floats and (is_checked_index or not access.is_index):
            draft = seen.draft.copy()
            draft.argument(buffer.name).indices = None
            draft.argument(buffer.name).fill = 0
            yield draft
    for fill in _FLOAT_FILLS if floats and (seen.untouched or is_sampled) else ():
        draft = seen.draft.copy()
        for buffer in floats:
            draft.argument(buffer.name).fill = fill
        yield draft


def tie_to_known_axes(seen: Measurements) -> Iterator[Draft]:
    """The host may know the length of the axis that is indexed."""
    for buffer in seen.buffers:
        fit = seen.fit(buffer) if buffer.host_sizes else None
        fitted, known = set(fit.sizes() if fit else ()), set(buffer.host_sizes)
        fitted -= {str(buffer.lanes)} - known
        for limit in _open_ranges(seen.draft):
            if len(known - fitted) == 1 and fitted - known == {limit}:
                yield _with_range(seen.draft, limit, *(known - fitted))
            elif len(known - fitted) == 1 and fitted - known == {f"{limit} + 1"}:
                yield _with_range(seen.draft, limit, f"{bracketed(*(known - fitted))} - 1")
            elif len(known - fitted) == 1 and fitted - known == {f"{limit} - 1"}:
                yield _with_range(seen.draft, limit, f"{bracketed(*(known - fitted))} + 1")


def tie_to_idle_count(seen: Measurements) -> Iterator[Draft]:
    """A count such as `num_classes` that sizes no buffer is probably that of the rows indexed."""
    sizes = [size for each in seen.used for size in _known_sizes(seen, each)]
    limits = [each for each in _open_ranges(seen.draft) if each in sizes]
    users = [*sizes, *(size for each in seen.draft.launch.values() for size in each)]
    counts = [n for n in seen.draft.passed if seen.sampler.is_size(n) and _COUNT.fullmatch(n)]
    idle = [n for n in counts if not any(seen.sampler.depends_on(each, n) for each in users)]
    idle = [n for n in idle if not any(n in seen.influences(each) for each in seen.unexplained)]
    if len(limits) == len(idle) == 1:
        yield _with_range(seen.draft, limits[0], idle[0])


def tie_coordinates(seen: Measurements) -> Iterator[Draft]:
    """Several buffers may each index one axis, as in `image[rows[i] * width + columns[i]]`.

    With the right ranges the last element is reached, so the extent is a multiple of each of them.
    """
    for buffer in seen.unexplained:
        influences = seen.influences(buffer)
        limits = [each for each in _open_ranges(seen.draft) if each in influences]
        names = sorted(filter(seen.sampler.is_size, influences - set(limits)))
        numbers = seen.sampler.repaired(
            seen.runs[0].numbers | dict(zip(names, _PRIMES, strict=False))
        )
        if len(limits) < 2 or numbers is None:
            continue
        for axes in itertools.islice(itertools.permutations(names, len(limits)), _MOST_ORDERS):
            ranges = {limit: numbers[axis] for limit, axis in zip(limits, axes, strict=True)}
            with contextlib.suppress(KbuildError):
                extent = seen.measure(numbers | ranges).extents[buffer.name].size
                if extent and extent % math.prod(ranges.values()) == 0:
                    draft = seen.draft.copy()
                    for limit, axis in zip(limits, axes, strict=True):
                        replace_range(draft, limit, axis)
                    yield draft


def tie_to_other_values(seen: Measurements) -> Iterator[Draft]:
    """Where a range leaves a size unexplained, try each other value on which that size depends."""
    for buffer in seen.unexplained:
        influences = seen.influences(buffer)
        for limit in (each for each in _open_ranges(seen.draft) if each in influences):
            # Two buffers may index the same axis, and the greater range then hides the other.
            others = [each for each in _open_ranges(seen.draft) if each in influences]
            names = sorted(influences - set(others))
            axes = [
                f"{name} + 1" if is_length else name
                for name, is_length in itertools.product(names, (False, True))
                if _is_its_axis(seen, buffer, limit, name, is_length)
            ]
            products = map(multiplied, itertools.combinations(names, 2)) if len(names) < 5 else ()
            for value in (*others, *axes, *names, *products):
                if not seen.sampler.depends_on(value, limit):
                    draft = _with_range(seen.draft, limit, value)
                    if "*" not in value or _is_sized_exactly(seen.of(draft), buffer):
                        yield draft


def _is_sized_exactly(seen: Measurements, buffer: DraftArgument) -> bool:
    """Among so many products, one would give a tight size by chance."""
    with contextlib.suppress(KbuildError):
        seen.measure_all()
        return seen.is_plain(buffer)
    return False


def _is_its_axis(
    seen: Measurements, buffer: DraftArgument, limit: str, name: str, is_length: bool
) -> bool:
    """Return whether a step in the range or in `name` could be a step along the same axis.

    A length may equal the axis's size, whereas an index stays below it.
    """
    base = seen.runs[0]

    def slope(changed: str) -> float:
        for run in seen.runs[1:]:
            if [n for n in run.numbers if run.numbers[n] != base.numbers[n]] == [changed]:
                growth = run.extents[buffer.name].size - base.extents[buffer.name].size
                return growth / (run.numbers[changed] - base.numbers[changed])
        return 0

    # With the range at `name`, the extent would be proportional to `name`.
    gap = base.numbers[name] + is_length - base.numbers[limit]
    size = base.extents[buffer.name].size + gap * slope(limit)
    return size == base.numbers[name] * (slope(name) + slope(limit))


def _largest_safe_range(seen: Measurements, draft: Draft, limit: str, is_index: bool) -> str | None:
    """Find the range of an index into buffers whose sizes are known without it."""
    base = seen.runs[0].numbers
    runs = [run for run in seen.runs if all(run.numbers[n] <= base[n] + 8 for n in base)]
    with contextlib.suppress(KbuildError):
        largest = [seen.largest_range(draft, limit, run.numbers) for run in runs]
        takes_any_value = min(largest) == LARGEST_RANGE - 1
        if takes_any_value and (not is_index or _indexes_whole_buffers(seen, draft, limit)):
            sizes = (n for n in draft.passed if seen.sampler.is_size(n))
            return next(sizes, str(base[limit]))
        fit = seen.fit_sizes(largest, runs) if max(largest) < LARGEST_RANGE - 1 else None
        return multiplied(fit.sizes()) if fit else None
    return None


def _indexes_whole_buffers(seen: Measurements, draft: Draft, limit: str) -> bool:
    """If a buffer has a constant size, its index may be in bits that the runs left at 0."""
    users = {each.name for each in draft.buffers if each.indices and each.indices.limit == limit}
    indexed = [each for each in seen.buffers if users & seen.accesses[each.name].indexed_by]
    return all(len(set(seen.sizes_of(each))) > 1 for each in indexed)


def write_data(seen: Measurements, draft: Draft) -> None:
    """Give `data` to each buffer of indices in `draft`, which has its sizes."""
    sizes = [size for each in draft.buffers for size in each.shape]
    for buffer in draft.buffers:
        if buffer.role not in ("", "inout"):  # The kernel computes these indices for itself.
            buffer.indices = None
    for limit in _open_ranges(draft):
        if any(seen.sampler.depends_on(size, limit) for size in sizes):
            continue
        users = [each for each in draft.buffers if each.indices and each.indices.limit == limit]
        is_index = any(seen.accesses[each.name].is_index for each in users)
        matters = is_index or any(limit in seen.influences(each) for each in seen.buffers)
        matters = matters and bool(users)
        found = _largest_safe_range(seen, draft, limit, is_index) if matters else None
        for buffer in users:
            if not matters and not (buffer.indices and buffer.indices.offsets):
                buffer.indices = None
            elif found is None:
                draft.guesses.append(f"the range of the indices in `{buffer.name}` is a guess")
        replace_range(draft, limit, found or "1")
    for buffer in draft.buffers:
        if buffer.indices:
            draft.data[buffer.name] = buffer.indices.code
        elif buffer.initial is not None and buffer.role == "inout":
            draft.data[buffer.name] = f"np.full(shape, {buffer.initial})"
        elif (
            buffer.fill
            and draft.dtype_of(buffer).kind == "int"
            and draft.dtype_of(buffer).limits[0]
        ):
            draft.data[buffer.name] = f"rng.integers({buffer.fill + 1}, size=shape)"
