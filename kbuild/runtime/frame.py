"""A frame is the block of host memory from which the driver reads a call's launches.

It has three parts:
- A slot of 8 bytes for each address and scalar of the call. Every call writes these.
- What the shape decides: a slot for each scratch buffer, each launch's CUlaunchConfig and
  parameters, and the bytes of variables and tables. A call writes these if the last call had
  another shape.
- Each launch's array of pointers to its parameters, which never changes. The pointer to a parameter
  that is one address or one scalar leads straight to its slot.

All shapes that launch the same kernels share one frame, so a new shape allocates no memory for it.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Mapping
from ctypes import c_uint64, c_void_p
from functools import partial
from typing import Any, NamedTuple

from . import driver
from .dtypes import DType
from .rounding import round_up
from .work import TENSOR_MAP_BYTES, KernelFunction, ParameterLayout, Work

SLOT_BYTES = 8


class CallSlots:
    """The addresses and scalars that a call passes to one variant on one card, in their order."""

    def __init__(
        self, dtypes: Mapping[str, DType], module_for: Callable[[bytes], driver.Module]
    ) -> None:
        """An address is a u64. `module_for` loads an image on the card, or finds it loaded."""
        self.module_for = module_for
        self.dtypes = dtypes
        self.frames: dict[object, Frame] = {}
        formats = [
            f"{dtype.struct_code or f'{dtype.size}s'}{SLOT_BYTES - dtype.size}x"
            for dtype in dtypes.values()
        ]
        self._pack_into = struct.Struct("<" + "".join(formats)).pack_into
        # pack(memory, 0, *values) raises struct.error or OverflowError if a value does not fit.
        self.pack: Callable[..., None] = self._pack_into
        if not all(dtype.struct_code for dtype in dtypes.values()):
            self.pack = self._encode_and_pack

    def _encode_and_pack(self, memory: Any, offset: int, *values: Any) -> None:
        encoded = (
            value if dtype.struct_code else dtype.encode_in_range(value)
            for dtype, value in zip(self.dtypes.values(), values, strict=True)
        )
        self._pack_into(memory, offset, *encoded)


class SlotCopy(NamedTuple):
    """Before each call, a slot's value is copied to a member of a struct. These are offsets."""

    destination: int
    source: int
    nbytes: int


class _LaunchLayout(NamedTuple):
    function: KernelFunction
    config_offset: int
    parameter_offsets: list[int]


class Frame:
    def __init__(self, work: Work, slots: CallSlots) -> None:
        """`work` is that of any shape that launches these kernels."""
        self.module = slots.module_for(work.image)
        self.cuda = driver.library()
        self.launch_kernel = self.cuda.cuLaunchKernelEx
        self.lock = threading.Lock()
        self.holder: object = None  # the launcher whose shape it now holds
        # If the last call was a single launch with no set-up, these are its launcher and stream.
        # A call with the same two then needs only `launch_again()`.
        self.repeater: object = None
        self.stream = 0
        self.scratch = [name for name in work.nbytes if name not in slots.dtypes]
        self.slot_of = {name: index for index, name in enumerate((*slots.dtypes, *self.scratch))}
        self._copies: list[SlotCopy] = []
        self._widths = {name: dtype.size for name, dtype in slots.dtypes.items()}

        self._shape_offset = self._end = SLOT_BYTES * len(slots.dtypes)
        self._formats = ["<"]
        self._add(f"{SLOT_BYTES * len(self.scratch)}x")
        layouts = [self._add_launch(launch.function) for launch in work.launches]
        self.symbol_offsets = [self._add_bytes(write.layout) for write in work.symbols]
        self.table_offsets = [self._add_bytes(table.layout) for table in work.tables]
        self._align()
        # This takes each launch's config and arguments, and then the variables' and tables' bytes.
        self.pack_shape = struct.Struct("".join(self._formats)).pack
        self._write_shape = struct.Struct(f"{self._end - self._shape_offset}s").pack_into
        # For each launch, the position and the offset of each parameter that may hold a tensor map.
        self.wide_parameters = [
            [
                (position, layout.parameter_offsets[position])
                for position, parameter in enumerate(layout.function.parameters)
                if parameter.size >= TENSOR_MAP_BYTES
            ]
            for layout in layouts
        ]

        pointer_count = sum(len(layout.parameter_offsets) for layout in layouts)
        self.memory = (c_uint64 * (self._end // SLOT_BYTES + pointer_count))()
        self.address = ctypes.addressof(self.memory)
        # For each launch: the word that holds its stream, and the arguments of cuLaunchKernelEx.
        self.launches = [self._add_pointers(layout) for layout in layouts]
        # Assigning to a view takes a tenth of the time of ctypes.memmove.
        view = memoryview(self.memory).cast("B")
        self._members = [
            (view[destination : destination + nbytes], view[source : source + nbytes])
            for destination, source, nbytes in self._copies
        ]
        if self.launches:
            self._launch_first = partial(self.launch_kernel, *self.launches[0][1:], None)
            self.launch_again = self._fill_and_launch if self._members else self._launch_first

    def fill_structs(self) -> None:
        """Copy the call's addresses and scalars to the members of structs that take them."""
        for member, slot in self._members:
            member[:] = slot

    def _fill_and_launch(self) -> Any:
        self.fill_structs()
        return self._launch_first()

    def hold(self, launcher: object, shape_bytes: bytes) -> None:
        """Write the part that a shape decides, as `pack_shape` gave it."""
        self._write_shape(self.memory, self._shape_offset, shape_bytes)
        self.holder = launcher
        self.scratch_blocks = (0, 0)  # the addresses that the scratch slots now point into
        self.mapped_addresses: dict[int, int] = {}  # each tensor map's buffer, by the map's offset

    def _add(self, struct_format: str) -> int:
        start = self._end
        self._formats.append(struct_format)
        self._end += struct.calcsize("<" + struct_format)
        return start

    def _align(self) -> None:
        self._add(f"{round_up(self._end, SLOT_BYTES) - self._end}x")

    def _add_launch(self, function: KernelFunction) -> _LaunchLayout:
        self._align()
        config_offset = self._add(driver.LAUNCH_CONFIG_FORMAT)
        offsets = []
        for parameter in function.parameters:
            patches = parameter.patches
            if len(patches) == 1 and self._width(patches[0].name) == parameter.size:
                self._add("0s")
                offsets.append(SLOT_BYTES * self.slot_of[patches[0].name])
            else:
                offsets.append(self._add_bytes(parameter))
        return _LaunchLayout(function, config_offset, offsets)

    def _width(self, name: str) -> int:
        return self._widths.get(name, SLOT_BYTES)

    def _add_bytes(self, parameter: ParameterLayout) -> int:
        start = self._add(f"{parameter.size}s")
        for offset, name in parameter.patches:
            slot = SLOT_BYTES * self.slot_of[name]
            self._copies.append(SlotCopy(start + offset, slot, self._width(name)))
        return start

    def _add_pointers(self, layout: _LaunchLayout) -> tuple[int, Any, Any, Any]:
        pointers = self.address + self._end
        for offset in layout.parameter_offsets:
            self.memory[self._end // SLOT_BYTES] = self.address + offset
            self._end += SLOT_BYTES
        stream_word = (layout.config_offset + driver.LAUNCH_CONFIG_STREAM_OFFSET) // SLOT_BYTES
        config = self.address + layout.config_offset
        function = self.module.function(layout.function.symbol)
        convert = c_void_p.from_param  # once, and not on each call
        return stream_word, convert(config), convert(function), convert(pointers)
