"""The layout of a frame: the block of host memory from which the driver reads a call's launches.

A frame starts with a slot of 8 bytes for each address and scalar of the call, and one for each
scratch buffer. Then each launch has its CUlaunchConfig, the array of pointers to its parameters,
and the parameters' bytes. The pointer to a parameter that is one address or one scalar leads
straight to its slot, so a repeated call has only the slots to write.

A layout does not depend on the shape, so it is worked out once for each sequence of kernels.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from ctypes import c_uint64, c_void_p
from typing import Any, NamedTuple

from . import driver
from .dtypes import DType
from .rounding import round_up
from .work import TENSOR_MAP_BYTES, KernelFunction, ParameterLayout, Work

SLOT_BYTES = 8
_CONFIG_BYTES = struct.calcsize("<" + driver.LAUNCH_CONFIG_FORMAT)


class CallSlots:
    """The addresses and scalars that a call passes to one variant on one card, in their order."""

    def __init__(self, dtypes: Mapping[str, DType]) -> None:
        """An address is a u64."""
        self.dtypes = dtypes
        self.layouts: dict[object, FrameLayout] = {}
        formats = [
            f"{dtype.struct_code or f'{dtype.size}s'}{SLOT_BYTES - dtype.size}x"
            for dtype in dtypes.values()
        ]
        self._pack_into = struct.Struct("<" + "".join(formats)).pack_into
        # pack(frame, 0, *values) raises struct.error or OverflowError if a value does not fit.
        self.pack: Callable[..., None] = self._pack_into
        if not all(dtype.struct_code for dtype in dtypes.values()):
            self.pack = self._encode_and_pack

    def _encode_and_pack(self, frame: Any, offset: int, *values: Any) -> None:
        encoded = (
            value if dtype.struct_code else dtype.encode_in_range(value)
            for dtype, value in zip(self.dtypes.values(), values, strict=True)
        )
        self._pack_into(frame, offset, *encoded)


class SlotCopy(NamedTuple):
    """Before each call, a slot's value is copied to a member of a struct. These are offsets."""

    destination: int
    source: int
    nbytes: int


class LaunchLayout(NamedTuple):
    handle: Any  # the CUfunction, already converted for ctypes
    config_offset: int
    pointers_offset: int
    parameter_offsets: list[int]
    wide_parameters: list[int]  # the positions of those that may hold a tensor map
    pack_into: Callable[..., None]  # takes the config's fields, the pointers, and the parameters


class FrameLayout:
    def __init__(self, module: driver.Module, work: Work, slots: CallSlots) -> None:
        self._widths = {name: dtype.size for name, dtype in slots.dtypes.items()}
        self.scratch = [name for name in work.nbytes if name not in slots.dtypes]
        self.slot_of = {name: index for index, name in enumerate((*slots.dtypes, *self.scratch))}
        self.copies: list[SlotCopy] = []
        self._end = SLOT_BYTES * len(self.slot_of)
        self.launches = [self._add_launch(module, launch.function) for launch in work.launches]
        self.symbol_offsets = [self._add_bytes(write.layout) for write in work.symbols]
        self.new_frame = c_uint64 * (round_up(self._end, SLOT_BYTES) // SLOT_BYTES)

    def _add_launch(self, module: driver.Module, function: KernelFunction) -> LaunchLayout:
        config_offset = round_up(self._end, SLOT_BYTES)
        pointers_offset = config_offset + _CONFIG_BYTES
        self._end = pointers_offset + SLOT_BYTES * len(function.parameters)
        formats = [driver.LAUNCH_CONFIG_FORMAT, f"{len(function.parameters)}Q"]
        offsets = []
        for parameter in function.parameters:
            if self._is_one_slot(parameter):
                offsets.append(SLOT_BYTES * self.slot_of[parameter.patches[0].name])
                formats.append("0s")
            else:
                offsets.append(self._add_bytes(parameter))
                formats.append(f"{parameter.size}s")
        return LaunchLayout(
            c_void_p.from_param(module.function(function.symbol)),
            config_offset,
            pointers_offset,
            offsets,
            [i for i, each in enumerate(function.parameters) if each.size == TENSOR_MAP_BYTES],
            struct.Struct("<" + "".join(formats)).pack_into,
        )

    def _width(self, name: str) -> int:
        return self._widths.get(name, SLOT_BYTES)

    def _is_one_slot(self, parameter: ParameterLayout) -> bool:
        patches = parameter.patches
        return len(patches) == 1 and self._width(patches[0].name) == parameter.size

    def _add_bytes(self, parameter: ParameterLayout) -> int:
        start = self._end
        self._end += parameter.size
        for offset, name in parameter.patches:
            slot = SLOT_BYTES * self.slot_of[name]
            self.copies.append(SlotCopy(start + offset, slot, self._width(name)))
        return start
