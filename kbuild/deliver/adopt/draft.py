"""A recipe in the making."""

from __future__ import annotations

import copy
import keyword
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbuild.build.toolchain.cpp import KernelDeclaration
from kbuild.deliver.adopt.macro_sources import MacroSources
from kbuild.hardware.target import Arch
from kbuild.recipe.declarations import RESERVED
from kbuild.recipe.expr import Value
from kbuild.runtime.dtypes import DTYPES, DType

Numbers = dict[str, int]  # a value for each of a draft's inputs
_FUNCTIONS = ("min", "max", "cdiv", "next_pow2", "np", "rng", "shape")


@dataclass
class Descriptor:
    """A struct that gives the kernel a buffer's sizes and strides, as torch's accessors do."""

    members: dict[str, object]  # as `structs` has them
    sizes_member: str
    strides_member: str


@dataclass
class Indices:
    """The contents of an input that chooses what the kernel accesses."""

    limit: str  # Each is below this, or at most this if they are offsets.
    offsets: list[str] = field(default_factory=list)  # their number, if they ascend from 0
    part: str = ""  # "starts", "ends" or "lengths", if it holds only that of each segment

    @property
    def code(self) -> str:
        """The Python that `data` makes them with."""
        if not self.offsets:
            bound = self.limit if self.limit.isdecimal() else f"max({self.limit}, 1)"
            return f"rng.integers({bound}, size=shape)"
        if not self.part:
            return f"np.linspace(0, {self.limit}, shape[-1])"
        edges = f"np.linspace(0, {self.limit}, np.prod(shape) + 1, dtype=int)"
        parts = {"starts": f"{edges}[:-1]", "ends": f"{edges}[1:]", "lengths": f"np.diff({edges})"}
        return f"{parts[self.part]}.reshape(shape)"


@dataclass
class DraftArgument:
    name: str
    dtype: str  # a dtype's name, or a variant's
    is_buffer: bool = False
    lanes: int = 1  # the elements in each of the kernel's vectors
    is_const: bool = False
    is_complex: bool = False  # If so, a tensor of the host's has one element for two of these.
    role: str = ""  # marks such as "out zero", or nothing for an input
    sizes: list[str] = field(default_factory=list)
    table: str = ""  # the array of pointers to its rows, if the kernel gets that in its place
    rows: str = "1"  # their number, which is not among `sizes`
    host_sizes: list[str] = field(default_factory=list)  # as the host code suggests them
    cover: list[str] = field(default_factory=list)  # plainer sizes, that other data may need
    multipliers: Mapping[str, int] = field(default_factory=dict)  # more for axes further in
    subscripts: frozenset[str] = frozenset()  # all that the kernel has, if it only subscripts it
    text_extent: str = ""  # how many vectors the kernel's text can reach, if it shows that
    segments: str = ""  # "offsets" or "lengths", if the kernel reads it as it would those
    is_allocated: bool = False  # whether the host allocates exactly those
    filling: str = ""  # "zeros" or "empty", if the host allocates it
    initial: float | None = None  # if the host fills it with another constant than 0
    place: tuple[int, str] | None = None  # its parameter's position, and its member if any
    unknown_type: str = ""  # its C++ type, until the compiler has told its dtype
    descriptor: Descriptor | None = None
    indices: Indices | None = None
    fill: float | None = None  # what it holds while it is measured, if not the usual value
    is_null: bool = False  # whether the kernel gets a null pointer while it is measured
    default: float | None = None
    remark: str = ""
    guess: str = ""  # what is not known about it

    @property
    def shape(self) -> list[str]:
        return [self.rows, *self.sizes] if self.table else self.sizes


@dataclass
class Input:
    """An integer that each case chooses."""

    hint: int | None = None  # the value that the file gives it
    is_flag: bool = False
    is_stride: bool = False  # whether the host takes it from a tensor's `stride`
    is_range: bool = False  # whether it was added as the limit of some indices


@dataclass
class Draft:
    kernel: KernelDeclaration
    source: Path
    include: list[Path]
    flags: list[str]
    macros: MacroSources
    arch: Arch | None = None  # if it needs the instructions of one chip
    headers: list[str] = field(default_factory=list)  # to include before the source
    link: list[Path] = field(default_factory=list)
    arguments: list[DraftArgument] = field(default_factory=list)
    inputs: dict[str, Input] = field(default_factory=dict)
    variants: dict[str, list[Value]] = field(default_factory=dict)
    params: dict[str, list[Value]] = field(default_factory=dict)
    overrides: list[str] = field(default_factory=list)
    lets: dict[str, str] = field(default_factory=dict)
    require: list[str] = field(default_factory=list)
    structs: dict[str, object] = field(default_factory=dict)
    arrays: dict[str, list[str]] = field(default_factory=dict)  # of numbers
    symbols: dict[str, str] = field(default_factory=dict)
    data: dict[str, str] = field(default_factory=dict)
    divisors: list[str] = field(default_factory=list)  # that split a thread's index into axes
    local_sizes: list[str] = field(default_factory=list)  # that the kernel computes for itself
    thread_bound: str = ""  # the `n` of its `if (i < n)`
    callee: str = ""
    open_template_arguments: list[str] = field(default_factory=list)  # that no caller gives
    lost_choice: str = ""  # the condition of a `switch` that chooses those, if it was not followed
    passed: list[str] = field(default_factory=list)
    unmentioned: list[str] = field(default_factory=list)  # of those, in the kernel's body
    only_multiplied: list[str] = field(default_factory=list)  # of those, as strides are
    parameter_types: str = ""  # as `overload` would list them
    overload: str = ""
    written_launch: str = ""
    launch: dict[str, list[str]] = field(default_factory=dict)  # grid, block and smem
    guessed_launch: list[str] = field(default_factory=list)  # which of those are guesses
    cases: list[Numbers] = field(default_factory=list)
    bench: list[Numbers] = field(default_factory=list)
    guesses: list[str] = field(default_factory=list)  # other than those of arguments and the launch
    notes: list[str] = field(default_factory=list)  # facts that its author should know
    advice: list[str] = field(default_factory=list)  # that becomes notes if it does not build
    problem: str = ""  # what went wrong when it was tried
    trial: str = "not_tried"  # or "not_built", "not_run", "fault" or "ran"
    _taken: set[str] = field(
        default_factory=lambda: {*RESERVED, *DTYPES, *keyword.kwlist, *_FUNCTIONS}
    )

    def copy(self) -> Draft:
        return copy.deepcopy(self)

    def argument(self, name: str) -> DraftArgument:
        return next(each for each in self.arguments if each.name == name)

    def is_free(self, name: str) -> bool:
        return name not in self._taken

    def new_name(self, wanted: str) -> str:
        """Return a name that is valid in a recipe, and that this one does not have yet."""
        name = re.sub(r"\W", "_", wanted, flags=re.ASCII) or "arg"
        if name[0].isdigit():
            name = f"v{name}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    @property
    def buffers(self) -> list[DraftArgument]:
        return [argument for argument in self.arguments if argument.is_buffer]

    @property
    def given_names(self) -> set[str]:
        """The names of all that the kernel is given, as arguments or in structs."""
        return {
            *self.passed,
            *re.findall(r"\w+", str([*self.structs.values(), *self.arrays.values()])),
        }

    @property
    def booleans(self) -> set[str]:
        return {each.name for each in self.arguments if each.dtype == "bool" and not each.is_buffer}

    def dtype_of(self, argument: DraftArgument) -> DType:
        """Return its dtype in the first variant."""
        return DTYPES[str(self.variants.get(argument.dtype, [argument.dtype])[0])]

    def define(self, name: str, expression: str) -> None:
        """Make a value a derived one, if it was an input."""
        self.inputs.pop(name, None)
        self.arguments = [each for each in self.arguments if each.name != name]
        self.lets[name] = expression

    def describe(self, buffer: DraftArgument, sizes: list[str]) -> None:
        """Give a buffer and its descriptor these sizes, and the strides of a contiguous buffer."""
        assert buffer.descriptor
        buffer.sizes = buffer.host_sizes = sizes
        buffer.is_allocated = True
        # A scalar keeps its own type in a struct, and a let takes that of the member.
        scalars = {each.name for each in self.arguments} & set(sizes)
        lets = {size: self.new_name(f"{buffer.name}_{size}") for size in sorted(scalars)}
        self.lets.update({name: size for size, name in lets.items()})
        sizes = [lets.get(size, size) for size in sizes]
        strides = [multiplied(sizes[axis + 1 :]) for axis in range(len(sizes))]
        buffer.descriptor.members[buffer.descriptor.sizes_member] = sizes
        buffer.descriptor.members[buffer.descriptor.strides_member] = strides

    def ask_for_struct(self, name: str, cpp_type: str) -> None:
        """Leave it to the user to fill in a struct whose members are not known."""
        if "tensormap" in cpp_type.lower():
            self.guesses.append(f"describe `{name}` in `tensor_maps`, and not in `structs`")
        else:
            self.guesses.append(f"give the members of `{cpp_type}` in `structs`")

    def drop_unused_inputs(self) -> None:
        """Remove each value of the host code, and each range of indices, that nothing mentions."""
        sizes = [each.shape for each in self.arguments]
        users = [sizes, self.launch, self.lets, self.require, self.structs, self.arrays, self.data]
        used = {*re.findall(r"\w+", str(users)), *(each.name for each in self.arguments)}
        self.inputs = {name: each for name, each in self.inputs.items() if name in used}

    def all_guesses(self) -> list[str]:
        of_arguments = (f"`{each.name}`: {each.guess}" for each in self.arguments if each.guess)
        of_launch = (f"the launch's `{key}` is a guess" for key in self.guessed_launch)
        return [*self.guesses, *of_arguments, *of_launch]


def bracketed(text: str) -> str:
    return text if text.isidentifier() or text.isdecimal() else f"({text})"


def multiplied(sizes: Sequence[str]) -> str:
    return sizes[0] if len(sizes) == 1 else " * ".join(map(bracketed, sizes)) or "1"
