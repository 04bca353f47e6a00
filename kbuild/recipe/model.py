"""What a recipe says, after its TOML has been checked."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from kbuild.base.errors import Location
from kbuild.hardware.target import Arch
from kbuild.recipe.expr import Expr, Value

COMPILERS = ("nvrtc", "nvcc", "pycuda")
FINISHES = ("second-kernel", "last-block", "cluster")
LAYOUTS = ("strided", "blocked")
# What the tuner may choose for a reduction, in place of the automatic rules.
KNOBS: dict[str, tuple[Value, ...]] = {
    "reduction.split": ("auto", *(2**bits for bits in range(13))),
    "reduction.threads": ("auto", 128, 256, 512, 1024),
    "reduction.finish": ("auto", *FINISHES[1:]),
}
TILING_TOTALS = ("threads", "lanes", "blocks", "registers", "smem")


@dataclass(frozen=True)
class RemoteCacheSettings:
    url: str
    write: bool = False
    timeout: float = 20
    options: Mapping[str, object] = field(default_factory=dict, hash=False, repr=False)

    def __str__(self) -> str:
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", self.url)  # without any secret


@dataclass(frozen=True)
class Project:
    """A `kbuild.toml`, or the defaults where there is none."""

    file: Path | None = None
    recipes: tuple[Path, ...] = ()
    templates: tuple[Path, ...] = ()
    include: tuple[Path, ...] = ()
    arch: tuple[Arch, ...] = ()
    flags: tuple[str, ...] = ()
    cache: Path | None = None
    name: str = ""  # of its package
    version: str = ""
    cache_limit: int = 10 << 30
    remote: RemoteCacheSettings | None = None

    def with_caches_of(self, other: Project) -> Project:
        return replace(self, cache=other.cache, cache_limit=other.cache_limit, remote=other.remote)


@dataclass(frozen=True)
class Word:
    """A piece of recipe text, and where it stands."""

    text: str
    where: Location = field(compare=False, repr=False)


@dataclass(frozen=True)
class Arg:
    """An entry of `args` or `scratch`."""

    name: str
    dtype: Word  # a dtype, or a compile-time name whose value is one
    shape: tuple[Expr, ...] | None  # None for a scalar
    role: str  # "in", "out", "inout" or "scratch"
    clear: str  # "zero", "clean" or ""
    where: Location

    @property
    def is_input(self) -> bool:
        return self.role in ("in", "inout")

    @property
    def is_output(self) -> bool:
        return self.role in ("out", "inout")


@dataclass(frozen=True)
class KernelCall:
    kernel: str  # empty for "the source's only kernel"
    template_args: tuple[Word, ...] | None
    args: tuple[Expr, ...]
    where: Location


@dataclass(frozen=True)
class LaunchSpec:
    call: KernelCall
    grid: tuple[Expr, ...]  # this and `block` are empty where a tiling is to derive them
    block: tuple[Expr, ...]
    cluster: tuple[Expr, ...] = ()
    smem: Expr | None = None
    carveout: Expr | None = None
    when: Expr | None = None
    overlap: Expr | None = None
    cooperative: Expr | None = None
    bounds: tuple[Expr, ...] = ()  # the most threads, and the least blocks for each SM
    overload: Word | None = None  # the kernel's parameter types, in C++

    def expressions(self) -> list[Expr]:
        optional = filter(
            None, (self.smem, self.carveout, self.when, self.overlap, self.cooperative)
        )
        return [*self.grid, *self.block, *self.cluster, *self.bounds, *optional]


@dataclass(frozen=True)
class Condition:
    test: Expr
    message: str = ""  # may have expressions in braces


@dataclass(frozen=True)
class Reduction:
    op: Word
    inputs: tuple[Word, ...]
    over: tuple[Expr, ...]
    outputs: tuple[Word, ...]
    before: Expr | None
    after: Expr | None
    finish: str
    tuning: Mapping[str, Expr]  # `split`, `threads`, `lanes` and `unroll`, unless left to kbuild
    where: Location


@dataclass(frozen=True)
class Axis:
    name: str
    size: Expr
    keys: Mapping[str, Expr]  # `block`, and whichever others the recipe gives
    is_loop: bool  # each block walks it; otherwise it is spread over blocks and threads
    where: Location


@dataclass(frozen=True)
class Tile:
    name: str
    space: str  # "registers" or "shared"
    dtype: Word
    shape: tuple[Expr, ...]  # an axis's name stands for its tile
    keys: Mapping[str, Expr]  # `stages`, `pad` and `swizzle`, if the recipe gives them
    where: Location


@dataclass(frozen=True, eq=False)  # hashed by identity, so that its lowering can be cached
class Tiling:
    axes: tuple[Axis, ...]
    tiles: tuple[Tile, ...]
    where: Location

    @property
    def spread(self) -> list[Axis]:
        return [axis for axis in self.axes if not axis.is_loop]

    @property
    def names(self) -> set[str]:
        """The values that it derives."""
        keys = {
            "loop": "size block unroll tiles",
            "spread": "size block unroll tiles warp thread vector layout threads lanes",
            "registers": "elements bytes registers",
            "shared": "rows cols stages pad swizzle row_bytes stage_bytes bytes offset",
        }
        kinds = {axis.name: "loop" if axis.is_loop else "spread" for axis in self.axes}
        kinds |= {tile.name: tile.space for tile in self.tiles}
        own = (f"{name}.{key}" for name, kind in kinds.items() for key in keys[kind].split())
        return {f"tiling.{name}" for name in (*TILING_TOTALS, *own)}


@dataclass(frozen=True)
class TensorMapSpec:
    name: str
    buffer: Word
    box: tuple[Expr, ...]
    shape: tuple[Expr, ...] | None  # None for the buffer's own
    swizzle: Expr | None
    when: Expr | None
    where: Location


@dataclass(frozen=True)
class Tolerance:
    rtol: float = 0.0
    atol: float = 0.0


@dataclass(frozen=True)
class PeerSpec:
    name: str
    kind: str  # "torch" or "recipe"
    code: Word


@dataclass(frozen=True)
class Data:
    """What fills an input buffer in a case."""

    source: Word  # a distribution, a NumPy expression or "file.py:function"
    offset: int = 0  # elements by which the buffer is moved off its alignment

    def __str__(self) -> str:
        return f"{self.source.text}@{self.offset}" if self.offset else self.source.text


Case = Mapping[str, Value | Data]


@dataclass(frozen=True)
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
    reduction: Reduction | None
    tiling: Tiling | None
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
    structs: Mapping[str, Mapping[str, Expr]]  # each one's members, as C++ names them
    symbols: Mapping[str, Expr]  # what each of the source's variables is set to before a call
    overrides: tuple[Word, ...]  # macros whose definitions in the source give way
    cases: tuple[Case, ...] = ()
    bench: tuple[Case, ...] = ()
    carried: Mapping[Path, bytes] = field(default_factory=dict, compare=False)  # its Python files
    # Filled in by a schedule:
    notes: tuple[Condition, ...] = ()  # the messages whose tests hold explain a plan
    template_values: Mapping[str, object] = field(default_factory=dict)

    @cached_property
    def buffers(self) -> dict[str, Arg]:
        return {a.name: a for a in (*self.args, *self.scratch) if a.shape is not None}

    @cached_property
    def scalars(self) -> dict[str, Arg]:
        return {a.name: a for a in self.args if a.shape is None}

    def passed(self) -> list[Expr]:
        """All that reaches a kernel: as an argument, as a member, or through a variable."""
        members = (expr for struct in self.structs.values() for expr in struct.values())
        args = (arg for launch in self.launches for arg in launch.call.args)
        return [*args, *members, *self.symbols.values()]

    @property
    def knobs(self) -> dict[str, tuple[Value, ...]]:
        """Those that the recipe leaves open. A fixed split promises fixed bits, so it has none."""
        reduction = self.reduction
        if reduction is None or "split" in reduction.tuning:
            return {}
        fixed = {*reduction.tuning, *["finish"] * (reduction.finish != "auto")}
        return {name: v for name, v in KNOBS.items() if name.partition(".")[2] not in fixed}

    @property
    def is_template(self) -> bool:
        return self.source is None or self.source.text.endswith(".j2")
