"""The digest under which an artifact's verdicts are stored.

Users' caches hold these digests, so the hashed text is spelled out here. It does not follow the
names or the order of any class's fields. A schedule spells its own part, in `key_fields`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping

from kbuild.build.render.memo import digest
from kbuild.measure.verify.forward import find_forward
from kbuild.measure.verify.python import data_codes, function_file
from kbuild.plan.config import Config
from kbuild.recipe.expr import Expr
from kbuild.recipe.model import (
    Arg,
    ArraySpec,
    Condition,
    Data,
    KernelCall,
    LaunchSpec,
    Recipe,
    TensorMapSpec,
    Tolerance,
    Waiver,
    Word,
)
from kbuild.recipe.schedule import KeyFields

# A verdict does not depend on these fields, nor on any location in a file. A test requires that
# every other field of a recipe changes the key, since a forgotten one would leave a stale pass.
IRRELEVANT_FIELDS: Mapping[type, tuple[str, ...]] = {
    Recipe: (
        # These change neither what runs nor what it is compared with.
        *("path", "version", "description", "bench", "peers", "flops", "budget", "notes"),
        *("backward", "shapes", "tuning", "allocates_scratch"),
        # What the bases say is in the other fields.
        "bases",
        # What these change shows in the cubin or in the configuration's label.
        *("project", "arch", "include", "variants", "params", "libraries", "prelude", "link"),
        # The references' files are hashed themselves.
        *("carried", "carried_forward"),
        # Only knobs fill this, and a verdict is stored for the configuration with no knobs.
        "runtime_lets",
    ),
    Arg: ("has_leading_axes",),  # the kernel and the reference see one axis either way
    Waiver: ("reason",),
    Expr: ("tree", "names", "verbatim"),  # these follow from how the text is written
}


def short_digest(*parts: object) -> str:
    """Hash numbers, text, and lists or dicts of them. A class's repr must not be among `parts`."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def verdict_key(config: Config, cubin_digest: str) -> str:
    """Return a digest of an artifact with its recipe's launches, cases and references."""
    recipe = config.recipe
    own = (serialise(recipe), reference_files(recipe))
    return short_digest(cubin_digest, config.label, own, *other_sources(recipe))


def other_sources(recipe: Recipe) -> list[object]:
    """Return what else the wanted values rest on: the files of `data`, and a backward's forward.

    It is empty for a recipe that has neither, so that such a recipe keeps its key.
    """
    sources: list[object] = [*_files(recipe, data_codes(recipe))]
    if forward := find_forward(recipe):
        sources += [serialise(forward), serialise(forward.variants), serialise(forward.params)]
        sources += reference_files(forward) + _files(forward, data_codes(forward, forward.cases))
    return sources


def reference_files(recipe: Recipe) -> list[str]:
    """Return a digest of each Python file that a reference names."""
    return _files(recipe, recipe.reference.values())


def _files(recipe: Recipe, codes: Iterable[Word]) -> list[str]:
    files = (function_file(code, recipe) for code in codes)
    return [digest(file) for file in files if file]


def serialise(value: object) -> object:
    """Return a recipe, or a part of one, as nested lists of pairs."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, KeyFields):
        set_fields = {name: part for name, part in value.items() if part not in (None, "", (), {})}
        return serialise(set_fields)
    if isinstance(value, Mapping):
        return [(key, serialise(item)) for key, item in value.items()]
    if type(value) is tuple:
        return [serialise(item) for item in value]
    return serialise(_fields(value))


def _fields(part: object) -> KeyFields:
    match part:
        case Expr() | Word():
            return KeyFields(text=part.text)
        case Arg():
            return KeyFields(
                name=part.name,
                dtype=part.dtype,
                shape=part.shape,
                role=part.role,
                clear=part.clear,
                is_optional=part.is_optional or None,
                default=part.default,
                is_complex=part.is_complex or None,
            )
        case Condition():
            return KeyFields(test=part.test, message=part.message)
        case KernelCall():
            return KeyFields(kernel=part.kernel, template_args=part.template_args, args=part.args)
        case LaunchSpec():
            return KeyFields(
                call=part.call,
                grid=part.grid,
                block=part.block,
                cluster=part.cluster,
                smem=part.smem,
                carveout=part.carveout,
                when=part.when,
                overlap=part.overlap,
                overlap_stream=part.overlap_stream,
                cooperative=part.cooperative,
                bounds=part.bounds,
                overload=part.overload,
                speculative_reads=part.speculative_reads,
            )
        case TensorMapSpec():
            return KeyFields(
                name=part.name,
                buffer=part.buffer,
                box=part.box,
                shape=part.shape,
                swizzle=part.swizzle,
                when=part.when,
                strides=part.strides,
            )
        case ArraySpec():
            return KeyFields(items=part.items, is_slices=part.is_slices or None)
        case Tolerance():
            return KeyFields(rtol=part.rtol, atol=part.atol)
        case Waiver():
            return KeyFields(finding=part.finding, file=part.file, line=part.line)
        case Data():
            return KeyFields(source=part.source, offset=part.offset)
        case Recipe():
            return _recipe_fields(part)
    raise TypeError(f"a verdict's key has no spelling for {type(part).__name__}")


def _recipe_fields(recipe: Recipe) -> KeyFields:
    fields = KeyFields(
        name=recipe.name,
        source=recipe.source,
        args=recipe.args,
        scratch=recipe.scratch,
        lets=recipe.lets,
        dimensions=recipe.dimensions,
        require=recipe.require,
        launches=recipe.launches,
    )
    if recipe.schedule:
        fields[recipe.schedule.key] = recipe.schedule.key_fields()
    fields.update(
        tensor_maps=recipe.tensor_maps,
        formulas=recipe.formulas,
        defines=recipe.defines,
        reference=recipe.reference,
        tolerance=recipe.tolerance,
        compiler=recipe.compiler,
        flags=recipe.flags,
        structs=recipe.structs,
        symbols=recipe.symbols,
        overrides=recipe.overrides,
        cases=recipe.cases,
        data=recipe.data,
        waivers=recipe.waivers,
        arrays=recipe.arrays,
        tile_sizes=recipe.tile_sizes,
    )
    return fields
