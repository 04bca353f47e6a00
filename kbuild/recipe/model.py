"""What a recipe says, after its TOML has been checked.

A new field of `Recipe`, or of one of its parts, also goes in `measure/verify/verdict_key.py`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import field, replace
from functools import cached_property
from pathlib import Path

from kbuild.base.errors import Location
from kbuild.base.record import record
from kbuild.hardware.target import Arch
from kbuild.recipe.expr import Expr, Value
from kbuild.recipe.schedule import Schedule
from kbuild.runtime.strides import stride_name

CUDA_MAJORS = (12, 13)
COMPILERS = ("nvrtc", "nvcc", "pycuda")


@record
class RemoteCacheSettings:
    url: str
    write: bool = False
    timeout: float = 20
    options: Mapping[str, object] = field(default_factory=dict, hash=False, repr=False)

    def __str__(self) -> str:
        """Return the URL without its credentials and its query, which may be secret."""
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", self.url)


@record
class Project:
    """A `kbuild.toml`, or the defaults where there is none."""

    file: Path | None = None
    recipes: tuple[Path, ...] = ()
    templates: tuple[Path, ...] = ()
    include: tuple[Path, ...] = ()
    libraries: tuple[Word, ...] = ()
    arch: tuple[Arch, ...] = ()
    flags: tuple[str, ...] = ()
    cache: Path | None = None
    name: str = ""  # the name of the package that `kbuild pack` makes
    version: str = ""
    license: str = ""
    modules: tuple[Word, ...] = ()  # the package's own Python files and folders
    requires: tuple[Word, ...] = ()  # what those need installed
    cuda: int | None = None  # the major version of CUDA to build with
    cache_limit: int = 10 << 30
    remote: RemoteCacheSettings | None = None

    def with_caches_of(self, other: Project) -> Project:
        """Return this project with the other's caches, and the CUDA version that fills them."""
        return replace(
            self,
            cache=other.cache,
            cache_limit=other.cache_limit,
            remote=other.remote,
            cuda=other.cuda,
        )


@record
class Word:
    """A piece of a recipe's text, with its location for error messages."""

    text: str
    where: Location = field(compare=False, repr=False)


@record
class Arg:
    """An entry of `args` or `scratch`."""

    name: str
    dtype: Word  # a dtype, or a compile-time name whose value is one
    shape: tuple[Expr, ...] | None  # None for a scalar
    role: str  # "in", "out", "inout" or "scratch"
    clear: str  # "zero", "clean" or ""
    where: Location
    has_leading_axes: bool = False  # its first size is written `*rows`
    is_optional: bool = False
    default: int | float | None = None  # a scalar's
    is_complex: bool = False  # `shape` then ends with a 2, for the real and the imaginary part

    @property
    def stride_names(self) -> list[str]:
        return [stride_name(self.name, axis) for axis in range(len(self.shape or ()))]

    @property
    def given_name(self) -> str:
        """The name that says, in an expression, whether this optional buffer was passed."""
        return f"{self.name}.given"

    @property
    def is_input(self) -> bool:
        return self.role in ("in", "inout")

    @property
    def is_output(self) -> bool:
        return self.role in ("out", "inout")


@record
class KernelCall:
    kernel: str  # empty for "the source's only kernel"
    template_args: tuple[Word, ...] | None
    args: tuple[Expr, ...]
    where: Location


@record
class LaunchSpec:
    call: KernelCall
    grid: tuple[Expr, ...]  # this and `block` may be empty until a schedule derives them
    block: tuple[Expr, ...]
    cluster: tuple[Expr, ...] = ()
    smem: Expr | None = None
    carveout: Expr | None = None
    when: Expr | None = None
    overlap: Expr | None = None
    overlap_stream: Expr | None = None
    cooperative: Expr | None = None
    bounds: tuple[Expr, ...] = ()  # as in __launch_bounds__: threads, and blocks for each SM
    overload: Word | None = None  # the kernel's parameter types, in C++
    speculative_reads: tuple[Word, ...] = ()  # inputs that it may read before its wait

    def expressions(self) -> list[Expr]:
        """Return every expression of the launch except the kernel's arguments."""
        ordering = (self.overlap, self.overlap_stream, self.cooperative)
        optional = (self.smem, self.carveout, self.when, *ordering)
        return [*self.grid, *self.block, *self.cluster, *self.bounds, *filter(None, optional)]


@record
class Condition:
    test: Expr
    message: str = ""  # may have expressions in braces


@record
class TensorMapSpec:
    name: str
    buffer: Word
    box: tuple[Expr, ...]
    shape: tuple[Expr, ...] | None  # None for the buffer's own shape
    swizzle: Expr | None
    when: Expr | None
    where: Location
    strides: tuple[Expr, ...] | None = None  # in elements; None for those that the shape implies


@record
class ArraySpec:
    """An entry of `arrays`. It lists buffers, tensor maps or numbers."""

    items: tuple[Expr, ...]
    is_slices: bool = False  # It has a pointer to each slice of its one item, along the first axis.

    @property
    def members(self) -> dict[str, Expr]:
        """The items, named like the members of a struct."""
        if self.is_slices:
            return {"[i]": self.items[0]}
        return {f"[{index}]": item for index, item in enumerate(self.items)}


@record
class Tolerance:
    rtol: float = 0.0
    atol: float = 0.0


@record
class Waiver:
    """A finding that the recipe accepts on one source line."""

    finding: str
    file: str  # the last parts of the file's path
    line: int
    reason: str
    where: Location

    def covers(self, finding: str, place: Location | None) -> bool:
        if finding != self.finding or place is None or place.path is None:
            return False
        parts = Path(self.file).parts
        return place.line == self.line and place.path.parts[-len(parts) :] == parts


@record
class PeerSpec:
    name: str
    kind: str  # "torch" or "recipe"
    code: Word
    is_compiled: bool = True  # whether a torch peer is timed under torch.compile too
    setup: tuple[tuple[str, Word], ...] = ()  # each name, and the untimed Python that gives it


@record
class Data:
    """What fills an input buffer in a case."""

    source: Word  # a distribution, a NumPy expression or "file.py:function"
    offset: int = 0  # elements by which the buffer is moved off its alignment

    def __str__(self) -> str:
        return f"{self.source.text}@{self.offset}" if self.offset else self.source.text


Case = Mapping[str, Value | Data]


@record
class SizeRange:
    """The multiples of `step` from `least` to `most`."""

    least: int
    most: int
    step: int


@record
class ShapeRange:
    """An entry of `shapes`."""

    family: str  # Several entries may have the same one, or none.
    weight: float  # how often a shape is drawn from this entry, beside the others
    sizes: Mapping[str, SizeRange | tuple[int, ...]]
    require: tuple[Expr, ...]
    where: Location


@record
class Tuning:
    """What a recipe's `[tuning]` says about tuning over its shapes."""

    candidates: tuple[Mapping[str, Value], ...] = ()  # A param that one lacks has its default.
    cost_terms: tuple[Expr, ...] = ()
    keep: int | None = None
    same_for: tuple[str, ...] = ()  # variants whose values all get one rule


@record
class Recipe:
    path: Path
    project: Project
    where: Location
    name: str
    version: str
    description: str
    source: Word | None
    args: tuple[Arg, ...]
    scratch: tuple[Arg, ...]
    variants: Mapping[str, tuple[Value, ...]]
    params: Mapping[str, tuple[Value, ...]]
    lets: Mapping[str, Expr]
    dimensions: tuple[str, ...]
    require: tuple[Condition, ...]
    launches: tuple[LaunchSpec, ...]
    schedule: Schedule | None
    tensor_maps: Mapping[str, TensorMapSpec]
    formulas: Mapping[str, Expr]
    defines: tuple[Word, ...] | None
    budget: Mapping[str, Expr]
    reference: Mapping[str, Word]
    tolerance: Mapping[str, Tolerance]
    peers: tuple[PeerSpec, ...]
    flops: Expr | None
    compiler: str
    arch: tuple[Arch, ...]
    flags: tuple[str, ...]
    include: tuple[Path, ...]
    structs: Mapping[str, Mapping[str, Expr]]  # each struct's members, under their C++ names
    symbols: Mapping[str, Expr]  # what each of the source's variables is set to before a call
    overrides: tuple[Word, ...]  # macros that replace the source's own #define
    arrays: Mapping[str, ArraySpec] = field(default_factory=dict)
    tile_sizes: Mapping[str, tuple[Expr, ...]] = field(default_factory=dict)  # by dimension
    libraries: tuple[Word, ...] = ()  # installed wheels, whose headers it may include
    prelude: Word | None = None
    link: tuple[Word, ...] = ()  # other source files
    cases: tuple[Case, ...] = ()
    bench: tuple[Case, ...] = ()
    data: Mapping[str, Data] = field(default_factory=dict)  # for each case that names none
    backward: Word | None = None  # the recipe that gives the gradients
    allocates_scratch: bool = False  # in a call from C whose caller gives none that fits
    waivers: tuple[Waiver, ...] = ()
    shapes: tuple[ShapeRange, ...] = ()
    tuning: Tuning = field(default_factory=Tuning)
    bases: tuple[Location, ...] = ()  # the start of each file that it extends, the nearest first
    # The contents of the Python files that it names, for a machine that cannot read them.
    carried: Mapping[Path, bytes] = field(default_factory=dict, compare=False)
    carried_forward: Recipe | None = field(default=None, compare=False)  # a backward's, likewise

    # A schedule fills these in when it is lowered.
    notes: tuple[Condition, ...] = ()  # `kbuild plan` shows each message whose test holds
    runtime_lets: frozenset[str] = frozenset()  # run-time values, even if their inputs are constant

    @cached_property
    def buffers(self) -> dict[str, Arg]:
        return {arg.name: arg for arg in (*self.args, *self.scratch) if arg.shape is not None}

    @cached_property
    def scalars(self) -> dict[str, Arg]:
        return {arg.name: arg for arg in self.args if arg.shape is None}

    @cached_property
    def number_names(self) -> tuple[str, ...]:
        """The numbers that a call gives: the dimensions, and then the other scalars."""
        return tuple(dict.fromkeys((*self.dimensions, *self.scalars)))

    @property
    def default_params(self) -> dict[str, Value]:
        return {name: values[0] for name, values in self.params.items()}

    def has_written(self, word: Word) -> bool:
        """Return whether `word` is in this recipe's file, or in one that it extends."""
        return word.where.path in (self.path, *(base.path for base in self.bases))

    def folder_for(self, word: Word) -> Path:
        """Return the folder at which a relative path in `word` starts."""
        path = word.where.path
        return path.parent if path and self.has_written(word) else self.path.parent

    def passed(self) -> list[Expr]:
        """Return all that reaches a kernel: arguments, members, arrays' items and variables."""
        members = (expr for struct in self.structs.values() for expr in struct.values())
        args = (arg for launch in self.launches for arg in launch.call.args)
        items = (item for array in self.arrays.values() for item in array.items)
        return [*args, *members, *items, *self.symbols.values()]

    def planning_expressions(self) -> Iterator[Expr]:
        """Yield every expression that stands for a number or a condition, and not for a buffer."""
        for buffer in self.buffers.values():
            yield from buffer.shape or ()
        yield from self.lets.values()
        yield from (condition.test for condition in self.require)
        yield from self.budget.values()
        yield from (size for sizes in self.tile_sizes.values() for size in sizes)
        if self.flops:
            yield self.flops
        for launch in self.launches:
            yield from launch.expressions()
        yield from (expr for expr in self.passed() if expr.names != {expr.text})
        for tensor_map in self.tensor_maps.values():
            yield from tensor_map.box
            yield from tensor_map.shape or ()
            yield from tensor_map.strides or ()
            yield from filter(None, (tensor_map.swizzle, tensor_map.when))
        if self.schedule:
            yield from self.schedule.expressions()

    @cached_property
    def strided_axes(self) -> dict[str, tuple[int, ...]]:
        """For each buffer that has any, the axes whose strides the recipe reads."""
        expressions = (*self.planning_expressions(), *self.passed())
        used = {name for expr in expressions for name in expr.names}
        read = {
            arg.name: tuple(axis for axis, name in enumerate(arg.stride_names) if name in used)
            for arg in self.args
        }
        return {name: axes for name, axes in read.items() if axes}

    @property
    def layout_names(self) -> list[str]:
        """The names of the arguments' strides, and of whether each optional one is given."""
        strides = [name for arg in self.args for name in arg.stride_names]
        return strides + [arg.given_name for arg in self.args if arg.is_optional]

    @property
    def reference_groups(self) -> list[tuple[Word, tuple[str, ...]]]:
        """Each reference, with the outputs that it returns, in order."""
        groups: dict[Location, tuple[Word, tuple[str, ...]]] = {}
        for name, code in self.reference.items():
            _, names = groups.get(code.where, (code, ()))
            groups[code.where] = code, (*names, name)
        return list(groups.values())

    @property
    def knobs(self) -> dict[str, tuple[Value, ...]]:
        """The choices that the schedule leaves to the tuner, with the values to try."""
        return self.schedule.knobs if self.schedule else {}

    def lists_let(self, name: str) -> bool:
        """Return whether a let says something that its schedule does not."""
        return self.schedule is None or self.schedule.lists_let(name)

    @property
    def derives_backward(self) -> bool:
        """Whether its schedule derives its backward. Any other recipe's "auto" names a file."""
        is_auto = self.backward is not None and self.backward.text == "auto"
        return is_auto and self.schedule is not None and self.schedule.derives_backward

    @property
    def is_template(self) -> bool:
        return self.source is None or self.source.text.endswith(".j2")
