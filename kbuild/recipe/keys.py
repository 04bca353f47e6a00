"""Every key of a recipe and of `kbuild.toml`, as JSON Schema. The loaders allow just these."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from kbuild.recipe.model import COMPILERS, CUDA_MAJORS
from kbuild.recipe.schedule import Schedules

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
FLAG: Schema = {"type": "boolean"}
EXPRESSION: Schema = {"type": ["string", "number", "boolean"]}


def one_of(words: Iterable[str]) -> Schema:
    return {"enum": list(words)}


def one_or_many(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def by_name(item: Schema) -> Schema:
    """Return the schema of a table whose keys the recipe's author chooses."""
    return {"type": "object", "additionalProperties": item}


def described(**keys: tuple[Schema, str]) -> dict[str, Schema]:
    """Return each key's schema, given its type and its description."""
    return {name: {**kind, "description": meaning} for name, (kind, meaning) in keys.items()}


def table_of(keys: Mapping[str, Schema], *required: str) -> Schema:
    """Return the schema of a table that may have only `keys`."""
    closed = {"type": "object", "properties": dict(keys), "additionalProperties": False}
    return {**closed, "required": list(required)} if required else closed


def text_or(table: Schema) -> Schema:
    return {"anyOf": [TEXT, table]}


LAUNCH = described(
    call=(TEXT, "Such as ns::kernel<T, BLOCK>(x, y, n)"),
    overload=(TEXT, "The parameters' C++ types, to choose among overloads"),
    grid=(one_or_many(EXPRESSION), "Blocks, on one to three axes"),
    block=(one_or_many(EXPRESSION), "Threads in a block, on one to three axes"),
    cluster=(one_or_many(EXPRESSION), "Blocks in a cluster, on one to three axes"),
    smem=(EXPRESSION, "Dynamic shared memory in bytes"),
    carveout=(EXPRESSION, "The share of L1 for shared memory: a percentage, or such as 64KB"),
    when=(EXPRESSION, "A condition for making this launch"),
    overlap=(EXPRESSION, "Whether it may start before the launch ahead of it ends"),
    overlap_stream=(EXPRESSION, "As `overlap`, even if the launch ahead of it is the caller's"),
    speculative_reads=(one_or_many(TEXT), "Inputs that it reads before its wait, as a guess"),
    cooperative=(EXPRESSION, "Whether all its blocks are resident at once"),
    bounds=(one_or_many(EXPRESSION), "As __launch_bounds__: threads, and blocks for each SM"),
)
TENSOR_MAP = described(
    buffer=(TEXT, "The buffer that it views"),
    box=(one_or_many(EXPRESSION), "The tile that one copy moves"),
    shape=(one_or_many(EXPRESSION), "The view's shape, if it is not the buffer's"),
    strides=(one_or_many(EXPRESSION), "The view's strides in elements, if it is not row-major"),
    swizzle=(EXPRESSION, "0, 32, 64 or 128 bytes"),
    when=(EXPRESSION, "A condition for making it"),
)
SLICES = described(slices=(TEXT, "A buffer. The array points to each slice along its first axis."))
BUDGET = described(
    registers=(EXPRESSION, "The most for each thread"),
    spill_bytes=(EXPRESSION, "The most bytes of spill stores"),
    stack_bytes=(EXPRESSION, "The most bytes of stack"),
    shared_bytes=(EXPRESSION, "The most static shared memory"),
    occupancy=(EXPRESSION, "The least share of an SM's warps, or number of blocks"),
)
TOLERANCE = described(
    rtol=({"type": "number", "minimum": 0}, "Relative"),
    atol=({"type": "number", "minimum": 0}, "Absolute"),
)
WAIVER = described(
    finding=(TEXT, "Its kind, as the message gives it, such as race"),
    at=(TEXT, "The source line, such as kernel.cu:12"),
    reason=(TEXT, "Why it is harmless"),
)
_SIZE: Schema = {"type": ["string", "integer"]}
SIZE_RANGE = described(
    min=(_SIZE, "The least size"),
    max=(_SIZE, "The greatest size"),
    step=(_SIZE, "Every size is a multiple of this. Default: 1"),
)
SHAPES = described(
    sizes=(
        by_name({"anyOf": [one_or_many(_SIZE), table_of(SIZE_RANGE, "min", "max")]}),
        "For each dimension, a range, a list or one size",
    ),
    require=(one_or_many(EXPRESSION), "Conditions on those sizes"),
    family=(TEXT, "A name by which commands can ask for these shapes"),
    weight=({"type": "number", "exclusiveMinimum": 0}, "How often they are drawn. Default: 1"),
)
TUNING = described(
    candidates=(one_or_many(by_name(EXPRESSION)), "The params to try. Default: all combinations"),
    cost_terms=(one_or_many(EXPRESSION), "Values with which a call's time grows, such as waves"),
    keep=({"type": "integer", "minimum": 1}, "The most configurations that a rule may have"),
    same_for=(one_or_many(TEXT), "Variants whose values all get one rule"),
)
PEER_KINDS = described(torch=(TEXT, "A torch expression"), recipe=(TEXT, "Another recipe"))
TORCH_PEER_OPTIONS = described(
    compile=(FLAG, "Whether to time it under torch.compile too. Default: true"),
    setup=(by_name(TEXT), "Untimed values for the expression: torch, or file.py:function"),
)
PEER = {**PEER_KINDS, **TORCH_PEER_OPTIONS}
_BUILDING = described(
    arch=(one_or_many({"type": ["string", "number"]}), "Architectures, such as sm_90a"),
    flags=(one_or_many(TEXT), "Compiler flags"),
    include=(one_or_many(TEXT), "Folders of headers, from this file's"),
    libraries=(one_or_many(TEXT), "Installed wheels whose headers it uses, such as torch"),
)
_BEFORE_SCHEDULES = _BUILDING | described(
    name=(TEXT, "Default: the file's stem"),
    extends=(TEXT, "A file whose keys this recipe takes, unless it has its own"),
    version=(TEXT, "Such as 1.2.0"),
    description=(TEXT, "What it computes"),
    source=(TEXT, "A .cu.j2 template, or a plain .cu"),
    prelude=(TEXT, "C++ to put before a source that does not stand alone"),
    link=(one_or_many(TEXT), "Other .cu files, whose device code the source uses"),
    args=(
        one_or_many(TEXT),
        "Each is `name: [optional] [out|inout] dtype[sizes]`, or `name: dtype [= default]`",
    ),
    scratch=(one_or_many(TEXT), "Each is `name: [zero|clean] dtype[sizes]`"),
    allocate_scratch=(FLAG, "Whether a call from C allocates the scratch that it is not given"),
    variants=(by_name(one_or_many(EXPRESSION)), "Compile-time choices that the caller makes"),
    params=(by_name(one_or_many(EXPRESSION)), "Compile-time choices that the tuner makes"),
    defines=(one_or_many(TEXT), "The values that become macros"),
    overrides=(one_or_many(TEXT), "Macros whose #define in the source gives way"),
    let=(by_name(EXPRESSION), "Derived values"),
    require=(one_or_many(EXPRESSION), "Conditions that a case must meet"),
    launch=(one_or_many(table_of(LAUNCH)), "The kernel launches, in order"),
)
_AFTER_SCHEDULES = described(
    tensor_maps=(by_name(table_of(TENSOR_MAP, "buffer", "box")), "Views for bulk copies"),
    formulas=(by_name(TEXT), "Element expressions for a template"),
    structs=(
        by_name({"type": "object"}),
        "The members of structs, for a kernel to take by value or by pointer",
    ),
    arrays=(
        by_name({"anyOf": [{"type": "array", "items": EXPRESSION}, table_of(SLICES, "slices")]}),
        "Arrays of pointers to buffers, of tensor maps, or of numbers",
    ),
    symbols=(by_name(EXPRESSION), "What __constant__ and __device__ variables are set to"),
    budget=(table_of(BUDGET), "Limits for each kernel"),
    tile_sizes=(
        by_name(one_or_many(EXPRESSION)),
        "For each dimension, the tile sizes whose edges verify tries",
    ),
    reference=(
        text_or(by_name(TEXT)),
        "For the outputs: NumPy, torch, file.py:function, recipe:NAME or git:REV",
    ),
    backward=(TEXT, "The recipe that gives the gradients"),
    data=(by_name(TEXT), "For an input, its data in every case that names none"),
    waive=(one_or_many(table_of(WAIVER, *WAIVER)), "Findings of the CPU device to accept"),
    tolerance=(by_name(table_of(TOLERANCE)), "For each output"),
    cases=(one_or_many(by_name(one_or_many(EXPRESSION))), "Bindings to verify. Lists multiply."),
    bench=(one_or_many(by_name(one_or_many(EXPRESSION))), "Bindings to time and to tune"),
    shapes=(one_or_many(table_of(SHAPES, "sizes")), "The shapes that it serves, as ranges"),
    tuning=(table_of(TUNING), "How `tune` chooses among configurations for those shapes"),
    peers=(by_name(text_or(table_of(PEER))), "What `bench` times beside it"),
    flops=(EXPRESSION, "The operations of one call"),
    compiler=(one_of(COMPILERS), "Default: nvrtc for a template, and nvcc for a plain .cu"),
)
REMOTE = described(
    url=(TEXT, "A folder, or a URL that fsspec opens"),
    write=(FLAG, "Whether to upload what is built. Default: false"),
    timeout=({"type": "number", "exclusiveMinimum": 0}, "Seconds for one transfer. Default: 20"),
    options=({"type": "object"}, "For the file system, such as endpoint_url"),
)
PROJECT = _BUILDING | described(
    name=(TEXT, "The package's"),
    version=(TEXT, "The package's"),
    license=(TEXT, "The package's, such as MIT"),
    modules=(one_or_many(TEXT), "Python files and folders to add to the package"),
    requires=(one_or_many(TEXT), "What the package's modules need, such as torch>=2.8"),
    cuda=({"enum": list(CUDA_MAJORS)}, "The major version of CUDA to build with"),
    recipes=(one_or_many(TEXT), "Folders of recipes"),
    templates=(one_or_many(TEXT), "Folders of templates"),
    cache=(TEXT, "The local cache's folder"),
    cache_limit=(TEXT, "The local cache's size. Default: 10GB"),
    remote=(text_or(table_of(REMOTE, "url")), "A cache that the team shares"),
)


def recipe_keys(schedules: Schedules) -> list[str]:
    return [*_BEFORE_SCHEDULES, *schedules, *_AFTER_SCHEDULES]


def recipe_schema(schedules: Schedules) -> Schema:
    tables = {key: schedule_class().schema for key, schedule_class in schedules.items()}
    whole = _BEFORE_SCHEDULES | tables | _AFTER_SCHEDULES
    partial = {key: _without_required(schema) for key, schema in whole.items()}
    stricter = {key: schema for key, schema in whole.items() if schema != partial[key]}
    recipe = table_of(partial)
    # A recipe that extends another may leave any required key to that one.
    recipe["anyOf"] = [{"required": ["args"], "properties": stricter}, {"required": ["extends"]}]
    return _document("A kbuild recipe", recipe)


def _without_required(schema: Any) -> Any:
    if isinstance(schema, dict):
        return {key: _without_required(part) for key, part in schema.items() if key != "required"}
    return [_without_required(part) for part in schema] if isinstance(schema, list) else schema


def project_schema() -> Schema:
    return _document("kbuild.toml", table_of(PROJECT))


def _document(title: str, table: Schema) -> Schema:
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": title, **table}
