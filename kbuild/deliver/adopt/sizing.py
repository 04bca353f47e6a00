"""Give a draft's buffers their roles and sizes, from runs on the CPU device at several sizes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping

from kbuild.base.errors import KbuildError, listed
from kbuild.deliver.adopt import indices
from kbuild.deliver.adopt.accesses import Access
from kbuild.deliver.adopt.draft import Draft, DraftArgument, Numbers, multiplied
from kbuild.deliver.adopt.extents import SHARED
from kbuild.deliver.adopt.fitting import Fit
from kbuild.deliver.adopt.measurements import Measurements, Run
from kbuild.deliver.adopt.sampling import ATTEMPTS, Sampler
from kbuild.deliver.adopt.terms import parsed

LOOSE_SIZE = "this size only covers what the kernel touched"
_UNTOUCHED = "no run touched it, so its size is not known"
_LARGEST_CASE = 100_000  # elements of a buffer
_OPTION_VALUES = (0, 1, 2)


def assume_roles(draft: Draft, accesses: Mapping[str, Access]) -> None:
    """Give the roles that the PTX suggests. They stand if the kernel cannot be run."""
    for name, access in accesses.items():
        draft.argument(name).role = _role(draft, draft.argument(name), access, is_whole=True)
        _accept_bytes(draft.argument(name), access)


def _accept_bytes(buffer: DraftArgument, access: Access) -> None:
    """A struct needs no dtype if it is never read, or if any bytes are valid, as in cuRAND's."""
    takes_any = not access.is_read or buffer.unknown_type.startswith("curandState")
    if buffer.guess and buffer.unknown_type not in ("", "void") and takes_any:
        buffer.guess, buffer.remark = "", f"the bytes of each `{buffer.unknown_type}`"


def settle(seen: Measurements) -> Draft:
    """Return the draft with all that its runs have shown."""
    draft = seen.draft.copy()
    draft.cases = _cases(seen)
    sources = dict.fromkeys(seen.accesses, seen)
    for other in itertools.chain(_with_other_options(seen), _with_null_pointers(seen)):
        for name in sources:
            if name in _names(sources[name].untouched) - _names(other.untouched):
                sources[name] = other
                draft.cases += [n for n in [other.runs[0].numbers] if n not in draft.cases]
        if all(name not in _names(each.untouched) for name, each in sources.items()):
            break
    for name, source in sources.items():
        _settle_size(source, draft.argument(name))
        _settle_role(source, draft.argument(name))
        if draft.argument(name).table and source.touching(draft.argument(name)):
            _settle_rows(source, draft.argument(name))
    for buffer in (each for each in draft.buffers if each.guess in (_UNTOUCHED, LOOSE_SIZE)):
        _size_from_subscripts(draft, buffer)
    if "smem" in draft.guessed_launch:
        _settle_shared_memory(seen, draft)
    indices.write_data(seen, draft)
    draft.drop_unused_inputs()
    return draft


def _names(buffers: list[DraftArgument]) -> set[str]:
    return {each.name for each in buffers}


def _with_other_options(seen: Measurements) -> Iterator[Measurements]:
    """A kernel may use a buffer only with another value of an option, such as `has_bias`."""
    base = seen.runs[0].numbers
    for name in filter(seen.sampler.is_option, base) if seen.untouched else ():
        for value in _OPTION_VALUES[: 2 if seen.draft.inputs[name].is_flag else None]:
            with contextlib.suppress(KbuildError):
                if value != base[name]:
                    run = seen.measure({**base, name: value})
                    if any(run.extents[each.name].size for each in seen.untouched):
                        other = seen.of(seen.draft)
                        other.measure_all({name: value})
                        yield other


def _with_null_pointers(seen: Measurements) -> Iterator[Measurements]:
    """A kernel may use a buffer only if another is not given."""
    for buffer in seen.buffers if seen.untouched else ():
        if seen.accesses[buffer.name].is_tested and not buffer.table:
            draft = seen.draft.copy()
            draft.argument(buffer.name).is_null = True
            other = seen.of(draft)
            with contextlib.suppress(KbuildError):
                run = other.measure(seen.runs[0].numbers)
                if any(run.extents[each.name].size for each in seen.untouched):
                    other.measure_all()
                    yield other


def _settle_size(seen: Measurements, buffer: DraftArgument) -> None:
    draft = seen.draft
    if seen.has_host_sizes(buffer):
        buffer.sizes = buffer.host_sizes
    elif not seen.is_plain(buffer) and (of_text := seen.fit_text(buffer)):
        buffer.sizes = _in_memory_order(seen, buffer, of_text.sizes())
        buffer.remark = "its size is from the kernel's offsets"
        buffer.guess = buffer.guess or _doubt_about_fit(seen, buffer, of_text)
    elif not seen.touching(buffer):
        buffer.sizes = _guessed_sizes(draft, buffer)
        if seen.accesses[buffer.name].is_used:
            buffer.guess = buffer.guess or _UNTOUCHED
        else:
            buffer.remark, buffer.guess = "the kernel does not use it", ""
    else:
        exact = seen.fit(buffer)
        fit, is_tight = (exact, True) if exact else seen.fit_from_above(buffer)
        buffer.sizes = _in_memory_order(seen, buffer, fit.sizes())
        if not fit.is_plain():
            cover, covers_tightly = seen.fit_from_above(buffer) if exact else (fit, is_tight)
            if covers_tightly:
                buffer.cover = _in_memory_order(seen, buffer, cover.sizes())
        block = {name for each in draft.launch["block"] for name in parsed(each).names}
        if not is_tight:
            buffer.guess = buffer.guess or LOOSE_SIZE
        elif block & draft.lets.keys() & set(buffer.sizes) and "cdiv" in str(buffer.sizes):
            buffer.guess = "this size follows the launch, so the kernel may lack a bounds check"
        elif not buffer.guess:
            buffer.guess = _doubt_about_fit(seen, buffer, fit)


def _settle_rows(seen: Measurements, buffer: DraftArgument) -> None:
    runs = seen.touching(buffer)
    counts = [run.extents[buffer.name].rows for run in runs]
    if fit := seen.fit_sizes(counts, runs):
        buffer.rows = multiplied(fit.sizes())
    else:
        buffer.rows = str(max(counts))
        buffer.guess = buffer.guess or "its number of rows only covers what the kernel touched"


def _doubt_about_fit(seen: Measurements, buffer: DraftArgument, fit: Fit) -> str:
    """Return why a size that matches every run may still be wrong, if there is a reason."""
    is_few = len(set(seen.sizes_of(buffer))) <= 2 * len(fit.factors)
    if is_few and not fit.is_plain() and seen.sizes_of(buffer) != seen.text_sizes(buffer):
        return "this size may match the few runs only by chance"
    if _only_covers_its_indices(seen, buffer, fit):
        return "this size only covers the indices that `data` gives"
    if lacking := seen.only_in_host_sizes(buffer, buffer.sizes):
        names = listed(sorted(lacking))
        return f"the runs show no effect of {names}, which the host has among its sizes"
    unvaried = dict.fromkeys([*seen.never_varied(), *seen.touched_only_at_one(buffer)])
    if stuck := [name for name in unvaried if not seen.draft.inputs[name].is_range]:
        return f"it may also depend on {listed(stuck)}"
    return ""


def _only_covers_its_indices(seen: Measurements, buffer: DraftArgument, fit: Fit) -> bool:
    """A table of such as `n + 1` rows is a sign that its indices were given the wrong range."""
    ranges = [name for name, each in seen.draft.inputs.items() if each.is_range]
    is_free = any(seen.sampler.depends_on(size, name) for size in fit.sizes() for name in ranges)
    is_shifted = bool(fit.margin) or any(each.endswith((" + 1", " - 1")) for each in fit.sizes())
    is_table = bool(seen.accesses[buffer.name].indexed_by) and not buffer.indices
    return is_table and is_shifted and not is_free


def _size_from_subscripts(draft: Draft, buffer: DraftArgument) -> None:
    """A buffer that the runs gave no size may be `flag[0]`, or have another one's subscripts."""
    if buffer.subscripts and all(each.isdecimal() for each in buffer.subscripts):
        buffer.sizes = [str((max(map(int, buffer.subscripts)) + 1) * buffer.lanes)]
        buffer.guess = ""
        return
    for other in draft.buffers if buffer.subscripts else ():
        if (other.subscripts, other.lanes, other.guess) == (buffer.subscripts, buffer.lanes, ""):
            buffer.sizes, buffer.guess = other.sizes, ""
            draft.notes.append(
                f"the runs gave `{buffer.name}` no size. It has the subscripts of `{other.name}`,"
                " and so its size"
            )
            return


def _settle_role(seen: Measurements, buffer: DraftArgument) -> None:
    access = seen.accesses[buffer.name]
    is_whole = bool(seen.touching(buffer)) and all(
        run.extents[buffer.name].written >= seen.sampler.size(buffer.sizes, run.numbers)
        for run in seen.touching(buffer)
    )
    buffer.role = _role(seen.draft, buffer, access, is_whole)
    # An earlier kernel may have filled a buffer that the host allocates.
    is_allocated_empty = buffer.role == "out" and access.is_read
    is_overwritten = buffer.role == "inout" and is_whole and buffer.initial is None
    if buffer.role == "inout" and not (access.is_read or access.is_updated or is_whole):
        buffer.remark = "the kernel writes only a part of it"
        if seen.draft.lost_choice and not buffer.guess:
            choice = f"the host's `switch {seen.draft.lost_choice}`"
            buffer.guess = f"{buffer.remark}, so check the template arguments against {choice}"
    elif is_allocated_empty or is_overwritten:
        buffer.role = "inout" if seen.reads_before_writing(buffer) else "out"


def _settle_shared_memory(seen: Measurements, draft: Draft) -> None:
    sizes = tuple(run.extents[SHARED].size for run in seen.runs)
    if fit := seen.fit_sizes(sizes, seen.runs) or seen.tight_cover(sizes, seen.runs):
        draft.launch["smem"] = [multiplied(fit.sizes())]
        draft.guessed_launch.remove("smem")
        draft.notes.append("`smem` is what the kernel touched of its dynamic shared memory")


def _in_memory_order(seen: Measurements, buffer: DraftArgument, sizes: list[str]) -> list[str]:
    """Put the outermost axis first, as far as the kernel's offsets show which that is."""
    draft = seen.draft

    def depth(size: str) -> tuple[int, ...]:
        names = parsed(size).names
        scalars = [
            each
            for each in draft.passed
            if each == size or seen.sampler.inputs_of(size) & _inputs_behind(seen, each)
        ]
        divided = [
            draft.divisors[::-1].index(each) + 1 for each in scalars if each in draft.divisors
        ]
        terms = max((buffer.multipliers.get(each, 0) for each in scalars), default=0)
        is_of_blocks = size in draft.launch["grid"]
        order = terms, max(divided, default=0), not is_of_blocks, bool(scalars), size.isidentifier()
        return not names, *order

    return sorted(sizes, key=depth)


def _inputs_behind(seen: Measurements, name: str) -> set[str]:
    """A let that is a product, such as a count of threads, says nothing about any one axis."""
    inputs = seen.sampler.inputs_of(name)
    return inputs if len(inputs) == 1 else set()


def _cases(seen: Measurements) -> list[Numbers]:
    """Take the first run, and the small one that has the most blocks."""

    def elements(run: Run) -> int:
        return max((each.size for each in run.extents.values()), default=0)

    def blocks(run: Run) -> tuple[int, int]:
        return seen.sampler.size(seen.draft.launch["grid"], run.numbers), elements(run)

    first, *others = seen.runs
    small = [run for run in others if elements(run) <= _LARGEST_CASE]
    chosen = [first, *sorted(small, key=blocks)[-1:]]
    return [run.numbers for run in chosen]


def _role(draft: Draft, buffer: DraftArgument, access: Access, is_whole: bool) -> str:
    if not access.is_written:
        return ""
    if access.is_stored and not (access.is_read or access.is_added_to or access.is_updated):
        if is_whole:
            return "out"
        return "out zero" if buffer.filling else "inout"
    if buffer.filling == "empty" and access.is_stored and not access.is_added_to:
        return "out"
    is_sum = access.is_added_to and not (access.is_read or access.is_stored or access.is_updated)
    # A counter's old value gives a thread its slot, or tells it that it is the last to arrive.
    is_counter = access.is_added_to and access.steers and draft.dtype_of(buffer).kind == "int"
    if buffer.initial is not None:
        return "inout"
    return "out zero" if is_sum or is_counter or buffer.filling == "zeros" else "inout"


def _guessed_sizes(draft: Draft, buffer: DraftArgument) -> list[str]:
    scalars = {each.name for each in draft.arguments}
    sampler = Sampler(draft)
    count = next((name for name in draft.inputs if name in scalars and sampler.is_size(name)), None)
    if count is None:
        return [str(buffer.lanes)]
    return [f"{buffer.lanes} * {count}" if buffer.lanes > 1 else count]


def guess_the_rest(draft: Draft) -> None:
    """Fill in whatever no run has settled, and mark it as a guess."""
    sampler = Sampler(draft)
    for buffer in draft.buffers:
        if draft.trial in ("not_built", "not_tried") and not buffer.is_const:
            buffer.role = {"zeros": "out zero", "empty": "out"}.get(buffer.filling, "inout")
        if not buffer.sizes:
            buffer.sizes = buffer.host_sizes or _guessed_sizes(draft, buffer)
            if not buffer.is_allocated:
                buffer.guess = buffer.guess or "its size is a guess"
    if not draft.cases:
        draft.cases = [next(sampler.starts(ATTEMPTS), dict.fromkeys(draft.inputs, 1))]
        draft.bench = list(sampler.larger(draft.cases[0]))[-1:] or draft.cases
