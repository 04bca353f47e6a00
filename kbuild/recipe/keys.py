"""Every key of a recipe and of `kbuild.toml`, as JSON Schema. The loaders allow just these."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from kbuild.recipe.model import COMPILERS, FINISHES

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
FLAG: Schema = {"type": "boolean"}
EXPRESSION: Schema = {"type": ["string", "number", "boolean"]}
OPS = ("sum", "mean", "min", "max", "argmin", "argmax", "logsumexp")


def _one_of(words: Iterable[str]) -> Schema:
    return {"enum": list(words)}


def _many(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _named(item: Schema) -> Schema:
    return {"type": "object", "additionalProperties": item}


def _keys(**keys: tuple[Schema, str]) -> dict[str, Schema]:
    return {name: {**kind, "description": meaning} for name, (kind, meaning) in keys.items()}


def _table(keys: Mapping[str, Schema], *required: str) -> Schema:
    closed = {"type": "object", "properties": dict(keys), "additionalProperties": False}
    return {**closed, "required": list(required)} if required else closed


LAUNCH = _keys(
    call=(TEXT, "Such as ns::kernel<T, BLOCK>(x, y, n)"),
    overload=(TEXT, "The parameters' C++ types, to choose among overloads"),
    grid=(_many(EXPRESSION), "Blocks, on one to three axes"),
    block=(_many(EXPRESSION), "Threads in a block, on one to three axes"),
    cluster=(_many(EXPRESSION), "Blocks in a cluster, on one to three axes"),
    smem=(EXPRESSION, "Dynamic shared memory in bytes"),
    carveout=(EXPRESSION, "The share of L1 for shared memory: a percentage, or such as 64KB"),
    when=(EXPRESSION, "A condition for making this launch"),
    overlap=(EXPRESSION, "Whether it may start before the launch ahead of it ends"),
    cooperative=(EXPRESSION, "Whether all its blocks are resident at once"),
    bounds=(_many(EXPRESSION), "As __launch_bounds__: threads, and blocks for each SM"),
)
REDUCTION_TUNING = _keys(
    split=(EXPRESSION, "auto, or how many blocks share one reduction"),
    threads=(EXPRESSION, "The block's size"),
    lanes=(EXPRESSION, "Threads to a short row, or across columns"),
    unroll=(EXPRESSION, "Loads in flight"),
)
REDUCTION = REDUCTION_TUNING | _keys(
    op=(_one_of(OPS), "The operation"),
    input=(_many(TEXT), "The buffers that are reduced"),
    over=(_many(EXPRESSION), "The axes, by dimension or by number"),
    outputs=(_many(TEXT), "The buffers that get the value, and the index"),
    before=(TEXT, "An expression of each element"),
    after=(TEXT, "An expression of `value`, the result"),
    finish=(_one_of(("auto", *FINISHES)), "How a split's parts are merged"),
)
SPREAD_AXIS = _keys(
    warp=(EXPRESSION, "A warp's tile"),
    thread=(EXPRESSION, "A thread's tile"),
    vector=(EXPRESSION, "Elements in one access"),
    layout=(TEXT, "strided or blocked"),
)
AXIS = SPREAD_AXIS | _keys(
    block=(EXPRESSION, "A block's tile"),
    unroll=(EXPRESSION, "How far its loop is unrolled"),
    loop=(FLAG, "Whether each block walks the whole axis"),
    size=(EXPRESSION, "Its extent, if it is not a dimension"),
)
REGISTER_TILE = _keys(tile=(TEXT, "Such as f32[m, n]"))
SHARED_TILE = REGISTER_TILE | _keys(
    stages=(EXPRESSION, "Copies of the tile"),
    pad=(EXPRESSION, "Elements added to each row"),
    swizzle=(EXPRESSION, "The swizzle's span in bytes"),
)
TILING = _keys(
    axes=(_named(_table(AXIS, "block")), "How each axis is cut"),
    registers=(_named({"anyOf": [TEXT, _table(REGISTER_TILE, "tile")]}), "Tiles in registers"),
    shared=(_named({"anyOf": [TEXT, _table(SHARED_TILE, "tile")]}), "Tiles in shared memory"),
)
TENSOR_MAP = _keys(
    buffer=(TEXT, "The buffer that it views"),
    box=(_many(EXPRESSION), "The tile that one copy moves"),
    shape=(_many(EXPRESSION), "The view's shape, if it is not the buffer's"),
    swizzle=(EXPRESSION, "0, 32, 64 or 128 bytes"),
    when=(EXPRESSION, "A condition for making it"),
)
BUDGET = _keys(
    registers=(EXPRESSION, "The most for each thread"),
    spill_bytes=(EXPRESSION, "The most bytes of spill stores"),
    stack_bytes=(EXPRESSION, "The most bytes of stack"),
    shared_bytes=(EXPRESSION, "The most static shared memory"),
    occupancy=(EXPRESSION, "The least share of an SM's warps, or number of blocks"),
)
TOLERANCE = _keys(
    rtol=({"type": "number", "minimum": 0}, "Relative"),
    atol=({"type": "number", "minimum": 0}, "Absolute"),
)
PEER = _keys(torch=(TEXT, "A torch expression"), recipe=(TEXT, "Another recipe"))
_BUILDING = _keys(
    arch=(_many({"type": ["string", "number"]}), "Architectures, such as sm_90a"),
    flags=(_many(TEXT), "Compiler flags"),
    include=(_many(TEXT), "Folders of headers, from this file's"),
)
RECIPE = _BUILDING | _keys(
    name=(TEXT, "Default: the file's stem"),
    version=(TEXT, "Such as 1.2.0"),
    description=(TEXT, "What it computes"),
    source=(TEXT, "A .cu.j2 template, or a plain .cu"),
    args=(_many(TEXT), "Each is `name: [out|inout] dtype[sizes]`, or `name: dtype`"),
    scratch=(_many(TEXT), "Each is `name: [zero|clean] dtype[sizes]`"),
    variants=(_named(_many(EXPRESSION)), "Compile-time choices that the caller makes"),
    params=(_named(_many(EXPRESSION)), "Compile-time choices that the tuner makes"),
    defines=(_many(TEXT), "The values that become macros"),
    overrides=(_many(TEXT), "Macros whose #define in the source gives way"),
    let=(_named(EXPRESSION), "Derived values"),
    require=(_many(EXPRESSION), "Conditions that a case must meet"),
    launch=(_many(_table(LAUNCH)), "The kernel launches, in order"),
    reduction=(
        _table(REDUCTION, "op", "input", "over", "outputs"),
        "In place of source and launch",
    ),
    tiling=(_table(TILING, "axes"), "Tiles of blocks, warps and threads"),
    tensor_maps=(_named(_table(TENSOR_MAP, "buffer", "box")), "Views for bulk copies"),
    formulas=(_named(TEXT), "Element expressions for a template"),
    structs=(_named({"type": "object"}), "The members of structs that are passed by value"),
    symbols=(_named(EXPRESSION), "What __constant__ and __device__ variables are set to"),
    budget=(_table(BUDGET), "Limits for each kernel"),
    reference=(_named(TEXT), "For each output, a NumPy expression or file.py:function"),
    tolerance=(_named(_table(TOLERANCE)), "For each output"),
    cases=(_many(_named(_many(EXPRESSION))), "Bindings to verify. Lists multiply."),
    bench=(_many(_named(_many(EXPRESSION))), "Bindings to time and to tune"),
    peers=(_named({"anyOf": [TEXT, _table(PEER)]}), "What `bench` times beside it"),
    flops=(EXPRESSION, "The operations of one call"),
    compiler=(_one_of(COMPILERS), "Default: nvrtc for a template, and nvcc for a plain .cu"),
)
REMOTE = _keys(
    url=(TEXT, "A folder, or a URL that fsspec opens"),
    write=(FLAG, "Whether to upload what is built. Default: false"),
    timeout=({"type": "number", "exclusiveMinimum": 0}, "Seconds for one transfer. Default: 20"),
    options=({"type": "object"}, "For the file system, such as endpoint_url"),
)
PROJECT = _BUILDING | _keys(
    name=(TEXT, "The package's"),
    version=(TEXT, "The package's"),
    recipes=(_many(TEXT), "Folders of recipes"),
    templates=(_many(TEXT), "Folders of templates"),
    cache=(TEXT, "The local cache's folder"),
    cache_limit=(TEXT, "The local cache's size. Default: 10GB"),
    remote=({"anyOf": [TEXT, _table(REMOTE, "url")]}, "A cache that the team shares"),
)


def schema(of_project: bool) -> Schema:
    table = _table(PROJECT) if of_project else _table(RECIPE, "args")
    title = "kbuild.toml" if of_project else "A kbuild recipe"
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": title, **table}
