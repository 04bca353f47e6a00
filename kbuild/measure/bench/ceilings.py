"""Measure a card's peak bandwidth and arithmetic, in the same run and way as the recipe."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kbuild.build.builder import Builder
from kbuild.device.program import Program
from kbuild.device.protocol import TimingDevice
from kbuild.device.worker import DeviceWorker
from kbuild.hardware.target import Target
from kbuild.measure.bench.internal_kernels import ARITHMETIC, COPY, READ, InternalKernels
from kbuild.measure.bench.timing import (
    TimingBuffers,
    TimingMethod,
    program_operation,
    repeat_bytes,
)
from kbuild.measure.verify.check import first_inputs
from kbuild.plan.plan import Plan
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Project
from kbuild.runtime.dtypes import DType

# Bandwidth is measured on a gigabyte, or on this many times the L2 cache if that is less.
_STREAM_BYTES = 1 << 30
_STREAM_L2_MULTIPLE = 64
_NOISE_BYTES = 1 << 20
_ROUNDS = 8192
_SMALL_INPUT = 16  # an input is small if another has over this many times its elements
_SUSPECT_RATIO = 1.1  # a time this many times below the floor cannot be right


@dataclass(frozen=True)
class Floor:
    """The least time that the card needs for a plan."""

    memory_us: float
    arithmetic_us: float | None  # None without `flops`, or without a ceiling for the dtype

    @property
    def us(self) -> float:
        return max(self.memory_us, self.arithmetic_us or 0.0)

    def makes_suspect(self, cold_us: float) -> bool:
        return self.us > _SUSPECT_RATIO * cold_us


class Ceilings:
    def __init__(
        self, worker: DeviceWorker, builder: Builder, target: Target, project: Project
    ) -> None:
        self._worker = worker
        self._target = target
        self._kernels = InternalKernels(builder, project, target)
        self.rates: dict[str, float] = {}  # in bytes or operations per microsecond
        self.flush = self._kernels.l2_flush()

    @cached_property
    def _arithmetic_types(self) -> Collection[Value]:
        """The dtypes whose multiply-adds can be measured."""
        return self._kernels.config(ARITHMETIC, T="f32").recipe.variants["T"]

    def _rate(self, name: str) -> float:
        if name not in self.rates:
            if name in ("read", "copy"):
                nbytes = min(_STREAM_BYTES, _STREAM_L2_MULTIPLE * self._target.l2_bytes)
                program = self._kernels.program(READ if name == "read" else COPY, n=nbytes // 4)
            else:
                program = self._kernels.program(ARITHMETIC, T=name, rounds=_ROUNDS)
            method = TimingMethod(self.flush, warm=program.plan.flops is not None, max_seconds=0.5)
            work = program.plan.flops or program.plan.bytes_moved
            self.rates[name] = work / self._worker.call(_time_us, program, method)
        return self.rates[name]

    def floor(self, plan: Plan) -> Floor:
        read = sum(buffer.used_bytes for buffer in plan.inputs)
        written = sum(buffer.used_bytes for buffer in plan.outputs)
        # A byte read and a byte written pair up, and move at the rate of a copy. That rate is not
        # worth measuring if the pairs are under 1% of the traffic.
        paired = 2 * min(read, written)
        memory_us = (read + written - paired) / self._rate("read")
        memory_us += paired / self._rate("copy" if 100 * paired > read + written else "read")
        dtype = _operand_type(plan)
        if not plan.flops or dtype is None or dtype.name not in self._arithmetic_types:
            return Floor(memory_us, None)
        # The fastest tensor instructions of sm_100 to sm_119 are not among those measured.
        if dtype.size == 2 and 100 <= self._target.arch.number < 120:
            return Floor(memory_us, None)
        return Floor(memory_us, plan.flops / self._rate(dtype.name))


def _operand_type(plan: Plan) -> DType | None:
    """Return the widest type of the float inputs, apart from small ones such as scales."""
    floats = [buffer for buffer in plan.inputs if buffer.dtype.kind == "float"]
    largest = max((buffer.size for buffer in floats), default=0)
    operands = [buffer.dtype for buffer in floats if buffer.size * _SMALL_INPUT >= largest]
    return max(operands, key=lambda dtype: dtype.size, default=None)


def _time_us(device: TimingDevice, program: Program, method: TimingMethod) -> float:
    plan = program.plan
    with device.scope() as scope:
        buffers = TimingBuffers(
            device, scope, plan, first_inputs(plan) if plan.flops else {}, method
        )
        if not plan.flops:
            for each in buffers.sets:
                for buffer in plan.inputs:
                    _fill_with_noise(device, each.addresses[buffer.name], buffer.nbytes)
        return buffers.time_in_turns([program_operation(buffers, program)])[0].median_us


def _fill_with_noise(device: TimingDevice, address: int, nbytes: int) -> None:
    """Draw one random piece and let the GPU repeat it, since drawing a gigabyte is slow."""
    drawn = min(nbytes, _NOISE_BYTES)
    device.upload(address, np.frombuffer(np.random.default_rng(0).bytes(drawn), np.uint8))
    repeat_bytes(device, address, drawn, nbytes)
