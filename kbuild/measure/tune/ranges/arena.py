"""GPU memory that is allocated and filled once, and then holds the buffers of shape after shape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

from kbuild.base.errors import CannotRun, RecipeError
from kbuild.device.protocol import Addresses, Array, TimingDevice
from kbuild.measure.bench.timing import L2_MULTIPLE, repeat_bytes
from kbuild.measure.verify.check import first_inputs
from kbuild.measure.verify.data import DISTRIBUTIONS, USUAL_DATA, make_input, source_of
from kbuild.measure.verify.forward import forward_configs
from kbuild.plan.plan import Buffer, Plan
from kbuild.runtime.rounding import round_up

_ALIGNMENT = 512
# Random data repeats after so many elements. The prime keeps rows of a usual length different.
_PERIOD = 1021 * 512


@dataclass
class _Region:
    scope: ExitStack
    address: int
    nbytes: int


class Copy(NamedTuple):
    destination: int
    source: int
    nbytes: int


class ArgumentSets(NamedTuple):
    addresses: Sequence[Addresses]  # Calls take turns on these, so that each one's reads are cold.
    restores: Sequence[Copy]  # what undoes the calls' changes to `inout` buffers


class Scratch(NamedTuple):
    addresses: Addresses
    clean_address: int  # The `clean` buffers are in one block, which must start as zeros.
    clean_bytes: int


def scratch_bytes(plan: Plan) -> int:
    return sum(round_up(buffer.nbytes, _ALIGNMENT) for buffer in plan.scratch)


class Arena:
    """A region for each buffer of one recipe's variant. Each grows as larger shapes come."""

    def __init__(self, device: TimingDevice) -> None:
        self._device = device
        self._regions: dict[tuple[str, str], _Region] = {}  # by buffer, and by what fills it

    def release(self) -> None:
        while self._regions:
            self._regions.popitem()[1].scope.close()

    def _reserve(self, key: tuple[str, str], nbytes: int) -> tuple[_Region, bool]:
        """Return a region of at least `nbytes`, and whether it is new."""
        nbytes = round_up(max(nbytes, 1), _ALIGNMENT)
        if old := self._regions.get(key):
            if old.nbytes >= nbytes:
                return old, False
            self._regions.pop(key).scope.close()
            if 8 * old.nbytes < self._device.free_bytes():
                nbytes = max(nbytes, 2 * old.nbytes)
        scope = ExitStack()
        region = self._regions[key] = _Region(scope, self._device.allocate(scope, nbytes), nbytes)
        return region, True

    def _random(self, plan: Plan, buffer: Buffer, nbytes: int) -> int:
        """Return memory that holds the buffer's distribution throughout. No kernel writes to it."""
        region, is_new = self._reserve((buffer.name, source_of(buffer, USUAL_DATA)), nbytes)
        if is_new:
            length = min(_PERIOD, region.nbytes // buffer.dtype.size)
            piece = replace(buffer, shape=(length,), strides=None)
            data = piece.to_bytes(make_input(plan, piece, 0, USUAL_DATA, {}))
            self._device.upload(region.address, data)
            repeat_bytes(self._device, region.address, piece.nbytes, region.nbytes)
        return region.address

    def _computed(self, buffer: Buffer, array: Array, stride: int, nbytes: int) -> int:
        region, _ = self._reserve((buffer.name, "computed"), nbytes)
        self._device.upload(region.address + buffer.offset_bytes, buffer.to_bytes(array))
        repeat_bytes(self._device, region.address, stride, nbytes)
        return region.address

    def place_arguments(self, plan: Plan, most_sets: int) -> ArgumentSets:
        """Lay out sets of the plan's arguments, in place of those of the shape before."""
        computed = _computed_inputs(plan)
        try:
            return self._place(plan, computed, most_sets)
        except CannotRun:  # Other shapes may have left regions that are larger than this one needs.
            self.release()
            return self._place(plan, computed, most_sets)

    def _place(self, plan: Plan, computed: Mapping[str, Array], most_sets: int) -> ArgumentSets:
        count = min(most_sets, self._sets_for_cold_reads(plan))
        sets: list[dict[str, int]] = [{} for _ in range(count)]
        restores = []
        for buffer in plan.arguments:
            stride = round_up(buffer.offset_bytes + buffer.nbytes, _ALIGNMENT)
            nbytes = count * stride
            start = 0
            if buffer.name in computed:
                start = self._computed(buffer, computed[buffer.name], stride, nbytes)
            elif buffer.arg.is_input:
                start = self._random(plan, buffer, nbytes)
            if buffer.arg.is_output:
                written = self._reserve((buffer.name, "written"), nbytes)[0].address
                if buffer.arg.is_input:
                    restores.append(Copy(written, start, nbytes))
                start = written
            for index, addresses in enumerate(sets):
                addresses[buffer.name] = start + index * stride + buffer.offset_bytes
        return ArgumentSets(sets, restores)

    def _sets_for_cold_reads(self, plan: Plan) -> int:
        flushing_bytes = L2_MULTIPLE * self._device.target.l2_bytes
        used_bytes = max(1, sum(buffer.used_bytes for buffer in plan.arguments))
        if used_bytes > 2 * flushing_bytes:
            return 1
        count = max(2, flushing_bytes // used_bytes + 1)
        set_bytes = sum(buffer.nbytes for buffer in plan.arguments)
        if set_bytes > used_bytes:  # Gaps take memory, and do nothing to flush the cache.
            count = max(1, min(count, self._device.free_bytes() // (2 * set_bytes)))
        return count

    def place_scratch(self, plans: Mapping[int, Plan]) -> dict[int, Scratch]:
        """Lay each plan's scratch over the others'. Leave out any for which the card lacks room."""
        needs = {number: scratch_bytes(plan) for number, plan in plans.items()}
        for nbytes in sorted(set(needs.values()), reverse=True):
            try:
                start = self._reserve(("", "scratch"), nbytes)[0].address
            except CannotRun:
                continue
            return {n: _scratch_at(start, plans[n]) for n in plans if needs[n] <= nbytes}
        raise CannotRun("the GPU lacks the memory for any candidate's scratch")


def _scratch_at(start: int, plan: Plan) -> Scratch:
    addresses = {}
    end = start
    clean_bytes = 0
    for buffer in sorted(plan.scratch, key=lambda buffer: buffer.arg.clear != "clean"):
        addresses[buffer.name] = end
        end += round_up(buffer.nbytes, _ALIGNMENT)
        if buffer.arg.clear == "clean":
            clean_bytes = end - start
    return Scratch(addresses, start, clean_bytes)


def _computed_inputs(plan: Plan) -> dict[str, Array]:
    """Make, on the host, the inputs whose data is not a distribution, and any that those need."""
    if forward_configs(plan.config):  # A backward's inputs are its forward's results.
        return first_inputs(plan)
    computed: dict[str, Array] = {}
    for buffer in plan.inputs:
        if source_of(buffer, USUAL_DATA) not in DISTRIBUTIONS:
            try:
                computed[buffer.name] = make_input(plan, buffer, 0, USUAL_DATA, computed)
            except RecipeError:  # It may read an input that was not made. If not, this raises too.
                return first_inputs(plan)
    return computed
