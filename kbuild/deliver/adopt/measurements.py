"""Runs of a draft on the CPU device at several sizes, and the formulas that explain them."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kbuild.base.errors import CannotRun, KbuildError
from kbuild.deliver.adopt import extents
from kbuild.deliver.adopt.accesses import Access
from kbuild.deliver.adopt.draft import Draft, DraftArgument, Numbers
from kbuild.deliver.adopt.extents import SHARED, Extent, Request
from kbuild.deliver.adopt.fitting import Fit, Series, fit_exactly, fit_from_above
from kbuild.deliver.adopt.runner import DraftRunner
from kbuild.deliver.adopt.sampling import ATTEMPTS, Sampler
from kbuild.deliver.adopt.terms import factors_of_text, rounded_up_in
from kbuild.device.protocol import KernelFault, MissingInstruction

LARGEST_RANGE = 1 << 12
_FEW_RUNS = 5


@dataclass(frozen=True)
class Run:
    numbers: Numbers
    extents: Mapping[str, Extent]  # of each buffer, and of SHARED if its size is not known

    @property
    def touched(self) -> int:
        return sum(extent.size > 0 for extent in self.extents.values())


class Measurements:
    """The runs of one draft, which is not changed.

    A buffer of indices is filled with its greatest value, so that the runs show what it indexes.
    """

    def __init__(self, draft: Draft, accesses: Mapping[str, Access], runner: DraftRunner) -> None:
        self.draft = draft
        self.accesses = accesses
        self._runner = runner
        self.sampler = Sampler(draft)
        self.buffers = [each for each in draft.buffers if each.name in accesses]
        self.runs: list[Run] = []
        self._faulted: list[Numbers] = []  # whatever the buffers' sizes
        self._fits: dict[str, Fit | None] = {}

    def of(self, draft: Draft) -> Measurements:
        """Return the measurements of another draft of the same kernel, with no runs yet."""
        return Measurements(draft, self.accesses, self._runner)

    def _requests(self, numbers: Numbers) -> dict[str, Request]:
        return {
            buffer.name: Request(
                self.accesses[buffer.name].is_written,
                self._contents(buffer, numbers),
                buffer.is_null,
            )
            for buffer in self.buffers
        }

    def measure(self, numbers: Numbers) -> Run:
        program = self._runner.program_to_measure(self.draft, numbers)
        if not program.launches:
            raise CannotRun("its grid is empty")
        requests, shared = self._requests(numbers), None
        if "smem" in self.draft.guessed_launch:
            shared = self.runs[0].extents[SHARED].size if self.runs else 0
        measured = self._runner.worker.call(extents.measure, program, requests, shared)
        self._runner.instructions += measured.instructions
        if isinstance(measured.extents, KbuildError):
            raise measured.extents
        return Run(numbers, measured.extents)

    def _contents(self, buffer: DraftArgument, numbers: Numbers) -> list[float]:
        if buffer.initial is not None and self.accesses[buffer.name].is_written:
            return [buffer.initial]
        if not buffer.indices:
            return [] if buffer.fill is None else [buffer.fill]
        limit = self.sampler.size([buffer.indices.limit], numbers)
        if buffer.indices.offsets:
            count = self.sampler.size(buffer.indices.offsets, numbers)
            edges = np.linspace(0, limit, max(count + bool(buffer.indices.part), 2), dtype=int)
            parts = {"starts": edges[:-1], "ends": edges[1:], "lengths": np.diff(edges)}
            return [int(each) for each in parts.get(buffer.indices.part, edges)]
        return [min(limit - 1, self.draft.dtype_of(buffer).limits[1])]

    def _first_run(self, fixed: Mapping[str, int]) -> Run:
        """Return a run that touches as many buffers as can be."""
        runs: list[Run] = []
        error: KbuildError = CannotRun("no sizes were found that meet `require`")
        for position, numbers in enumerate(self.sampler.starts(ATTEMPTS)):
            try:
                runs.append(self.measure({**numbers, **fixed}))
            except MissingInstruction:
                raise  # No other sizes would help.
            except KbuildError as failure:
                error = failure if position == 0 else error
            if runs and all(runs[-1].extents[each.name].size for each in self.used):
                break
        if not runs:
            raise error
        return max(runs, key=lambda run: run.touched)

    def measure_all(self, fixed: Mapping[str, int] | None = None) -> None:
        self.runs = [self._first_run(fixed or {})]
        base = self.runs[0].numbers
        for numbers in self.sampler.around(base):
            self._add_run({**numbers, **(fixed or {})})
        for numbers in self.sampler.with_more_blocks([run.numbers for run in self.runs]):
            self._add_run({**numbers, **(fixed or {})})
        for name in self.never_varied():  # Its large values may have been too large to run.
            halved = {n: max(1, base[n] // 2) for n in base if self.sampler.is_size(n)}
            for others in (base, base | halved):
                doubled = self.sampler.repaired({**others, name: 2 * base[name]}, name)
                if doubled and name in self.never_varied():
                    self._add_run({**doubled, **(fixed or {})})

    def _add_run(self, numbers: Numbers) -> None:
        if all(run.numbers != numbers for run in self.runs):
            try:
                self.runs.append(self.measure(numbers))
            except KernelFault:
                self._faulted.append(numbers)
            except KbuildError:  # The kernel need not take every size.
                return

    @property
    def used(self) -> list[DraftArgument]:
        return [each for each in self.buffers if self.accesses[each.name].is_used]

    @property
    def untouched(self) -> list[DraftArgument]:
        """The buffers that the PTX accesses, and that no run did."""
        return [each for each in self.used if not self.touching(each)]

    @property
    def unexplained(self) -> list[DraftArgument]:
        """The buffers for which no size was found that holds exactly what each run touched."""
        return [
            each for each in self.buffers if self.touching(each) and not self._is_explained(each)
        ]

    @property
    def unsized(self) -> list[DraftArgument]:
        """Those of the unexplained buffers that do not even have a tight size."""
        return [
            b for b in self.unexplained if self.has_host_sizes(b) or not self.fit_from_above(b)[1]
        ]

    @cached_property
    def score(self) -> tuple[int, ...]:
        """This is greater where the runs are explained better."""
        touched = [each for each in self.buffers if self.touching(each)]
        # A change that pins a size to 1 would explain much, and leave little to be tested.
        ones = [
            n for n, value in self.runs[0].numbers.items() if value == 1 and self.sampler.is_size(n)
        ]
        flaws = self.faulty_values(), ones, self.unexplained, self.unsized
        return len(touched), *(-len(each) for each in flaws), sum(map(self.is_plain, touched))

    def faulty_values(self) -> dict[str, list[int]]:
        """Return the values of each input that fault, while the others are as in the first run."""
        base = self.runs[0].numbers
        found = {
            name: [each[name] for each in self._faulted if {**each, name: base[name]} == base]
            for name in base
        }
        return {name: values for name, values in found.items() if values}

    def series(self, texts: Iterable[str], runs: list[Run]) -> dict[str, Series]:
        return {t: tuple(self.sampler.size([t], run.numbers) for run in runs) for t in texts}

    @cached_property
    def _derived_sizes(self) -> list[str]:
        """The expressions that the host or the kernel computes from the inputs."""
        draft = self.draft
        products = [*draft.lets.values(), *draft.local_sizes]
        factors = [each for text in products for each in factors_of_text(text)]
        return list(dict.fromkeys([*draft.lets, *factors]))

    def fit_sizes(self, sizes: Iterable[int], runs: list[Run]) -> Fit | None:
        inputs = sorted(self.draft.inputs, key=lambda name: not self.draft.inputs[name].is_range)
        grid = [] if "grid" in self.draft.guessed_launch else self.draft.launch["grid"]
        threads = (each for size in grid for each in rounded_up_in(size) if each not in inputs)
        others = self.series([*self._derived_sizes, *grid, *threads], runs)
        return fit_exactly(tuple(sizes), self.series(inputs, runs), others)

    def touching(self, buffer: DraftArgument) -> list[Run]:
        return [run for run in self.runs if run.extents[buffer.name].size]

    def sizes_of(self, buffer: DraftArgument) -> Series:
        return tuple(run.extents[buffer.name].size for run in self.touching(buffer))

    def fit(self, buffer: DraftArgument) -> Fit | None:
        if buffer.name not in self._fits:
            fit = self.fit_sizes(self.sizes_of(buffer), self.touching(buffer))
            self._fits[buffer.name] = None if self._is_seldom_touched(buffer) else fit
        return self._fits[buffer.name]

    def _is_seldom_touched(self, buffer: DraftArgument) -> bool:
        """Any formula would match so few runs."""
        return len(self.touching(buffer)) < min(_FEW_RUNS, len(self.runs) / 2)

    def fit_from_above(self, buffer: DraftArgument) -> tuple[Fit, bool]:
        return self._cover(self.sizes_of(buffer), self.touching(buffer))

    def _cover(self, sizes: Series, runs: list[Run]) -> tuple[Fit, bool]:
        return fit_from_above(sizes, self.series([*self.draft.inputs, *self._derived_sizes], runs))

    def tight_cover(self, sizes: Series, runs: list[Run]) -> Fit | None:
        fit, is_tight = self._cover(sizes, runs) if all(sizes) else (None, False)
        return fit if is_tight else None

    def text_sizes(self, buffer: DraftArgument) -> Series:
        """Return what the kernel's text can reach in each run, or nothing if it does not show."""
        runs = self.runs if buffer.text_extent else []
        return tuple(
            self.sampler.size([buffer.text_extent], r.numbers) * buffer.lanes for r in runs
        )

    def fit_text(self, buffer: DraftArgument) -> Fit | None:
        """Return a plain product for what the text can reach, unless some run went further."""
        sizes = self.text_sizes(buffer)
        pairs = zip(sizes, self.runs, strict=False)
        if any(size < run.extents[buffer.name].size for size, run in pairs):
            return None
        fit = self.fit_sizes(sizes, self.runs)
        return fit if fit and fit.is_plain() else None

    def tight_fit(self, buffer: DraftArgument) -> Fit | None:
        if (exact := self.fit(buffer)) or not self.touching(buffer):
            return exact
        fit, is_tight = self.fit_from_above(buffer)
        return fit if is_tight else None

    def influences(self, buffer: DraftArgument) -> set[str]:
        """Return the inputs whose change alone has changed a buffer's extent."""
        base, found = self.runs[0], set()
        for run in self.runs[1:]:
            changed = [name for name in run.numbers if run.numbers[name] != base.numbers[name]]
            if len(changed) == 1 and run.extents[buffer.name] != base.extents[buffer.name]:
                found.add(changed[0])
        return found

    def is_indexed_by_floats(self, buffer: DraftArgument) -> bool:
        """Such as an image that is sampled. What a run touches of it depends on the data."""
        sources = map(self.draft.argument, self.accesses[buffer.name].indexed_by)
        return any(self.draft.dtype_of(each).kind == "float" for each in sources)

    def has_host_sizes(self, buffer: DraftArgument) -> bool:
        """Return whether the runs bear out the sizes that the host code suggests."""
        if not buffer.host_sizes or buffer.descriptor:
            return bool(buffer.host_sizes)
        ratios = {
            self.sampler.size(buffer.host_sizes, run.numbers) / run.extents[buffer.name].size
            for run in self.touching(buffer)
        }
        if len(ratios) <= 1:  # A constant other than 1 means that the host has another dtype.
            return ratios <= {1}
        fit = self.fit(buffer)
        # Among many formulas one may fit by chance, and the host's size was reached in some runs.
        is_doubtful = fit is None or (min(ratios) == 1 and not fit.is_plain())
        is_partial = self.is_indexed_by_floats(buffer) or is_doubtful
        return buffer.is_allocated or (min(ratios) >= 1 and is_partial)

    def only_in_host_sizes(self, buffer: DraftArgument, sizes: list[str]) -> set[str]:
        """Return the inputs on which the host's sizes for a buffer depend, and `sizes` do not."""
        of_host, of_runs = (
            set().union(*map(self.sampler.inputs_of, each)) for each in (buffer.host_sizes, sizes)
        )
        return set(filter(self.sampler.is_size, of_host - of_runs))

    def stays_in_host_sizes(self, buffer: DraftArgument, runs: list[Run]) -> bool:
        return all(
            self.sampler.size(buffer.host_sizes, run.numbers) >= run.extents[buffer.name].size
            for run in runs
        )

    def _is_explained(self, buffer: DraftArgument) -> bool:
        if self.has_host_sizes(buffer):
            return self.stays_in_host_sizes(buffer, self.runs)
        return self.fit(buffer) is not None

    def is_plain(self, buffer: DraftArgument) -> bool:
        """Return whether its size is the host's, or a product of names."""
        if self.has_host_sizes(buffer):
            return True
        fit = self.fit(buffer)
        return bool(fit and fit.is_plain())

    def largest_range(self, draft: Draft, limit: str, numbers: Numbers) -> int:
        """Return the largest range of an index at which the kernel stays within a draft's sizes."""
        sizes = {
            b.name: self.sampler.size(draft.argument(b.name).sizes, numbers) for b in self.buffers
        }
        program = self._runner.program_to_measure(self.draft, numbers)

        def is_too_large(value: int) -> bool:
            requests = self._requests({**numbers, limit: value})
            return not self._runner.worker.call(extents.stays_within, program, requests, sizes)

        return bisect.bisect_left(range(1, LARGEST_RANGE), True, key=is_too_large)

    def reads_before_writing(self, buffer: DraftArgument) -> bool:
        """An option may decide that, so each is tried both ways."""
        base = self.runs[0].numbers
        options = [name for name in base if self.sampler.is_option(name)]
        for numbers in [base, *({**base, name: int(not base[name])} for name in options)]:
            try:
                program = self._runner.program_to_measure(self.draft, numbers)
                arguments = program, self._requests(numbers), buffer.name
                if self._runner.worker.call(extents.reads_before_writing, *arguments):
                    return True
            except KbuildError:
                return True
        return False

    def never_varied(self) -> list[str]:
        """Return the sizes at which the kernel ran only near the first value that was tried."""
        base = self.runs[0].numbers

        def far(values: Iterable[Numbers]) -> set[str]:
            return {n for each in values for n in base if each[n] >= min(2 * base[n], base[n] + 16)}

        tried, varied = far(self.sampler.around(base)), far(run.numbers for run in self.runs)
        return sorted(filter(self.sampler.is_size, tried - varied))

    def touched_only_at_one(self, buffer: DraftArgument) -> list[str]:
        """Return the sizes that the runs varied, and with which a buffer was then not touched."""

        def is_varied(name: str, runs: list[Run]) -> bool:
            return len({run.numbers[name] for run in runs}) > 1

        touching = self.touching(buffer)
        sizes = filter(self.sampler.is_size, touching[0].numbers if touching else ())
        return [n for n in sizes if is_varied(n, self.runs) and not is_varied(n, touching)]
