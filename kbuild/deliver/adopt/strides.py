"""Changes to a draft that come from the lengths of its buffers' axes.

With all strides 0, a kernel touches only the innermost axis of a buffer. With one stride more than
0, the extent grows with the length of that stride's axis.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from kbuild.base.errors import KbuildError, listed
from kbuild.deliver.adopt.conditions import drop_multiples, require_groups
from kbuild.deliver.adopt.draft import Draft, bracketed, multiplied
from kbuild.deliver.adopt.indices import replace_range
from kbuild.deliver.adopt.measurements import Measurements, Run
from kbuild.deliver.adopt.sampling import Sampler

_STEP_NAME = re.compile(r"(?i)\w+_(offset|step)|inc_?[a-z]|s_?\d\d?")
_STEP = 16  # a stride that keeps any vector aligned


def make_dense(seen: Measurements) -> Iterator[Draft]:
    """Give each stride the value that it has in a contiguous buffer."""
    return _with_dense(seen, [name for name in seen.draft.inputs if _is_stride(seen, name)])


def make_unnamed_dense(seen: Measurements) -> Iterator[Draft]:
    """Where a buffer has no size, a value that only multiplies its indices may be a stride."""
    draft = seen.draft
    names = set().union(*map(seen.influences, seen.unsized)) - seen.sampler.inputs_of_launch()
    names.update(seen.faulty_values())  # A stride in bytes has to keep the elements aligned.
    strides = [name for name in draft.only_multiplied if name in names]
    return _with_dense(seen, strides if seen.unsized else [])


def _with_dense(seen: Measurements, strides: list[str]) -> Iterator[Draft]:
    if not strides:
        return
    # The outermost comes first among the parameters, unless they are named as `ldy, ldz` are.
    if len({name[:-1] for name in strides}) == 1 and {name[-1] for name in strides} <= set("xyz"):
        strides.sort(reverse=True)
    flat = seen.of(seen.draft)
    axes: dict[str, list[tuple[str, list[str] | None]]] = {}
    units: dict[str, int] = {}  # the bytes of an element, for each stride that is in bytes
    try:
        flat.measure_all(dict.fromkeys(strides, 0))
        for stride in strides:
            moved = [flat.measure({**run.numbers, stride: _STEP}) for run in flat.runs]
            if not _is_linear(flat, moved[0], stride):
                continue
            for name in seen.accesses:
                pairs = zip(moved, flat.runs, strict=True)
                growth = [a.extents[name].size - b.extents[name].size for a, b in pairs]
                if max(growth) > 0:
                    if any(each % _STEP for each in growth):
                        units[stride] = seen.draft.dtype_of(seen.draft.argument(name)).size
                    lengths = [each * units.get(stride, 1) // _STEP + 1 for each in growth]
                    fit = flat.fit_sizes(lengths, flat.runs)
                    axes.setdefault(name, []).append((stride, fit.sizes() if fit else None))
    except KbuildError:
        return
    yield from require_groups(flat)
    draft = seen.draft.copy()
    dense: dict[str, str] = {}
    for buffer in seen.buffers:
        if buffer.name in axes and (innermost := flat.tight_fit(buffer)):
            sizes = [each for each in innermost.sizes() if each != "1"]
            for stride, length in reversed(axes[buffer.name]):
                length_in_bytes = " * ".join([*map(bracketed, sizes), f"sizeof({buffer.dtype})"])
                dense.setdefault(stride, length_in_bytes if stride in units else multiplied(sizes))
                if length is None:
                    break
                sizes = length + sizes
            else:  # This gives the order of its axes too.
                draft.argument(buffer.name).host_sizes = buffer.host_sizes or sizes
    for stride, value in dense.items():
        draft.define(stride, value)
        drop_multiples(draft, stride)
    if dense:
        draft.notes.append(f"{listed(dense)}: these strides are for contiguous buffers")
        yield draft


def _is_stride(seen: Measurements, name: str) -> bool:
    """A value named like an offset is a stride if the kernel multiplies it by an index."""
    if seen.sampler.is_stride(name):
        return True
    if _STEP_NAME.fullmatch(name) and seen.draft.inputs[name].hint is None:
        with contextlib.suppress(KbuildError):
            near, far = (seen.measure({**seen.runs[0].numbers, name: n}) for n in (0, _STEP))
            return any(far.extents[n].size > near.extents[n].size + _STEP for n in seen.accesses)
    return False


def _is_linear(flat: Measurements, moved: Run, stride: str) -> bool:
    """A value that is only named like a stride, such as the side of a cube, is not."""
    runs = flat.runs[0], moved, flat.measure({**moved.numbers, stride: 2 * _STEP})
    sizes = ([run.extents[name].size for run in runs] for name in flat.accesses)
    return all(second - first == third - second for first, second, third in sizes)


def tie_described_axes(seen: Measurements) -> Iterator[Draft]:
    """Make each size in an accessor equal to the length that the kernel uses along that axis."""
    described = [each for each in seen.buffers if each.descriptor]
    if not described:
        return
    draft = seen.draft.copy()

    def lengths(axis: int | None) -> dict[str, list[int]]:
        along = seen.of(_with_one_stride(seen.draft, axis))
        runs = [along.measure(run.numbers) for run in seen.runs]
        return {each.name: [run.extents[each.name].size for run in runs] for each in described}

    with contextlib.suppress(KbuildError):
        # This is 1, unless the struct takes its last axis to be contiguous whatever its stride is.
        innermost = lengths(None)
        for axis in range(max(len(each.host_sizes) for each in described)):
            measured = lengths(axis)
            for buffer in (each for each in described if axis < len(each.host_sizes)):
                sizes = measured[buffer.name]
                if axis < len(buffer.host_sizes) - 1:
                    pairs = zip(sizes, innermost[buffer.name], strict=True)
                    sizes = [size - max(inner - 1, 0) for size, inner in pairs]
                runs = [run for run, size in zip(seen.runs, sizes, strict=True) if size]
                if fit := seen.fit_sizes(filter(None, sizes), runs):
                    _tie(seen, draft, buffer.host_sizes[axis], multiplied(fit.sizes()))
    if draft != seen.draft:
        yield draft


def _with_one_stride(draft: Draft, axis: int | None) -> Draft:
    """Return a draft in which each accessor's stride is 1 along `axis`, and else 0."""
    draft = draft.copy()
    for buffer in draft.buffers:
        if descriptor := buffer.descriptor:
            strides = [int(each == axis) for each in range(len(buffer.host_sizes))]
            descriptor.members[descriptor.strides_member] = strides
    return draft


def _tie(seen: Measurements, draft: Draft, size: str, length: str) -> None:
    if length in seen.draft.inputs and seen.draft.inputs[length].is_range:
        if length in draft.inputs:
            replace_range(draft, length, size)
        return
    is_free = size in draft.inputs and not Sampler(draft).depends_on(length, size)
    # A kernel that reads only x[0] says nothing about a size that has other uses.
    has_other_uses = any(
        size in seen.influences(b) for b in seen.buffers if size not in b.host_sizes
    )
    if is_free and not (length.isdecimal() and has_other_uses):
        draft.define(size, length)
