"""Match the variants and arguments of a case to those of the recipe that is its reference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kbuild.base.errors import CannotRun
from kbuild.measure.verify.python import plan_values
from kbuild.plan.config import Config
from kbuild.plan.plan import Buffer, Plan
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Arg, Case, Data, Recipe, Word
from kbuild.runtime.dtypes import DTYPES, DType


def matching_choices(recipe: Recipe, plan: Plan) -> dict[str, Value]:
    """Return the variants and params of `recipe` that stand for those of `plan`."""
    own = {**plan.values, **plan.config.choices}
    choices = {name: own[name] for name, listed in recipe.params.items() if own.get(name) in listed}
    for name, listed in recipe.variants.items():
        if name not in own:
            continue
        if own[name] in listed:
            choices[name] = listed[listed.index(own[name])]
            continue
        # A plain kernel in f32 serves a fast one in f16.
        dtype = DTYPES.get(str(own[name]))
        others = [DTYPES[str(value)] for value in listed if value in DTYPES]
        wider = [other for other in others if dtype and _holds(other, dtype)]
        if not wider:
            raise CannotRun(f"it has no variant {name}={own[name]}")
        choices[name] = min(wider, key=lambda each: each.size).name
    return choices


def _holds(wide: DType, narrow: DType) -> bool:
    """Return whether every value of `narrow` is one of `wide`."""
    if wide.kind == narrow.kind == "float":
        return wide.precision >= narrow.precision and wide.largest >= narrow.largest
    return wide.kind == narrow.kind and bool(np.can_cast(narrow.numpy, wide.numpy))


@dataclass(frozen=True)
class Pairing:
    """For each name among a reference's arguments, the name that the checked recipe has for it."""

    inputs: Mapping[str, str]
    outputs: Mapping[str, str]  # only those that are compared
    scalars: Mapping[str, str]

    @classmethod
    def of(cls, recipe: Recipe, own: Recipe, compared: Sequence[str]) -> Pairing:
        def inputs(each: Recipe) -> list[Arg]:
            return [arg for arg in each.args if arg.is_input and arg.shape is not None]

        def outputs(each: Recipe) -> list[Arg]:
            return [arg for arg in each.args if arg.is_output]

        def scalars(each: Recipe) -> list[Arg]:
            return [arg for name, arg in each.scalars.items() if name not in each.dimensions]

        paired = _pairs(outputs(recipe), outputs(own))
        if not set(compared) <= set(paired.values()):
            paired = _pairs(outputs(recipe), [own.buffers[name] for name in compared])
        return cls(
            _pairs(inputs(recipe), inputs(own)),
            {theirs: ours for theirs, ours in paired.items() if ours in compared},
            _pairs(scalars(recipe), scalars(own)),
        )

    @property
    def buffers(self) -> dict[str, str]:
        return {**self.inputs, **self.outputs}

    @property
    def renamed(self) -> dict[str, str]:
        return {a: b for a, b in {**self.buffers, **self.scalars}.items() if a != b}


def _pairs(theirs: Sequence[Arg], ours: Sequence[Arg]) -> dict[str, str]:
    """Pair arguments by name, and the rest in order if both sides have as many left."""
    shared = {arg.name for arg in theirs} & {arg.name for arg in ours}
    pairs = {arg.name: arg.name for arg in theirs if arg.name in shared}
    left = [[arg for arg in side if arg.name not in shared] for side in (theirs, ours)]
    if len(left[0]) != len(left[1]):
        left = [[a for a in side if not a.is_optional and a.default is None] for side in left]
    if len(left[0]) == len(left[1]):
        pairs.update({a.name: b.name for a, b in zip(*left, strict=True)})
    return pairs


def matching_case(config: Config, plan: Plan, pairing: Pairing, compared: Sequence[str]) -> Case:
    """Return the case of `config` that computes what `plan` does, on dense and aligned buffers."""
    recipe = config.recipe
    _require_same_options(recipe, plan, pairing)
    for name in compared:
        if name not in pairing.outputs.values():
            hint = "name this reference only for the outputs that it has"
            raise CannotRun(f"it has no output for `{name}`", hint=hint)
    given = {}
    for arg in (arg for arg in recipe.args if arg.shape is not None):
        is_given = pairing.buffers.get(arg.name) in plan.buffers
        if arg.is_optional:
            given[arg.given_name] = is_given
        is_needed = is_given if arg.is_optional else True
        if is_needed and arg.is_input and pairing.inputs.get(arg.name) not in plan.buffers:
            raise CannotRun(f"it needs the input `{arg.name}`, which this case does not have")
    return {**_dimensions(recipe, plan, pairing), **_scalars(config, plan, pairing), **given}


def _require_same_options(recipe: Recipe, plan: Plan, pairing: Pairing) -> None:
    """An option that the reference lacks, such as a bias, must be left out of the case."""
    known = {*pairing.inputs.values(), *pairing.scalars.values()}
    known.update(recipe.variants, recipe.dimensions)
    for arg in (arg for arg in plan.config.recipe.args if arg.name not in known):
        if arg.is_optional and arg.is_input and arg.name in plan.buffers:
            raise CannotRun(f"it has no input for `{arg.name}`")
        if arg.default is not None and plan.values[arg.name] != arg.default:
            raise CannotRun(f"it has no scalar for `{arg.name}`, which is not at its default")


def _dimensions(recipe: Recipe, plan: Plan, pairing: Pairing) -> dict[str, Value]:
    """Read the dimensions off the buffers' shapes, since the two recipes may name them apart."""
    found: dict[str, Value] = {}
    for theirs, ours in pairing.buffers.items():
        axes = recipe.buffers[theirs].shape or ()
        if buffer := plan.buffers.get(ours):
            shape = (buffer.size,) if len(axes) == 1 else buffer.shape
            for axis, size in zip(axes, shape, strict=True) if len(axes) == len(shape) else ():
                found.setdefault(axis.text, size)
    found = {**plan.values, **found}
    for name in recipe.dimensions:
        if name not in found:
            hint = "give it the same name in both recipes"
            raise CannotRun(f"nothing here gives its dimension `{name}`", hint=hint)
    return {name: found[name] for name in recipe.dimensions}


def _scalars(config: Config, plan: Plan, pairing: Pairing) -> dict[str, Value]:
    own = plan.config
    found = {}
    for name, arg in config.recipe.scalars.items():
        ours = name if name in plan.values else pairing.scalars.get(name, name)
        if name in config.recipe.dimensions:
            continue
        if ours in own.recipe.scalars and own.dtype(own.recipe.scalars[ours]) != config.dtype(arg):
            found[name] = plan_values(plan)[ours]  # rounded as the checked kernel receives it
        elif isinstance(plan.values.get(ours), int | float):
            found[name] = plan.values[ours]
        elif arg.default is None:
            hint = "give it the same name in both recipes, or a default"
            raise CannotRun(f"nothing here gives its scalar `{name}`", hint=hint)
    return found


def same_strides(recipe: Recipe, plan: Plan, pairs: Mapping[str, str]) -> dict[str, Value]:
    """Return the bindings that give the buffers of `recipe` the strides of `plan`'s.

    `pairs` has, for a buffer of `recipe`, the name of the buffer that stands for it in `plan`.
    """
    bindings = {}
    for theirs, ours in pairs.items():
        if (buffer := plan.buffers.get(ours)) and buffer.strides:
            names = zip(recipe.buffers[theirs].stride_names, buffer.arg.stride_names, strict=False)
            bindings.update({new: plan.values[old] for new, old in names if old in plan.case})
    return bindings


def same_layouts(recipe: Recipe, plan: Plan, pairing: Pairing) -> Case:
    """Return the bindings that give the buffers of `recipe` the strides and offsets of `plan`'s."""
    offsets = {
        theirs: Data(Word("auto", recipe.buffers[theirs].where), buffer.data.offset)
        for theirs, ours in pairing.buffers.items()
        if (buffer := plan.buffers.get(ours)) and buffer.data
    }
    return {**same_strides(recipe, plan, pairing.buffers), **offsets}


def require_same_buffers(theirs: Plan, ours: Plan, pairing: Pairing) -> None:
    for name, own_name in (*pairing.inputs.items(), *pairing.outputs.items()):
        if own_name not in ours.buffers:
            continue
        buffer, own = theirs.buffers[name], ours.buffers[own_name]
        both = f"its `{name}` is {buffer}, and `{own_name}` here is {own}"
        if not _has_same_elements(buffer, own):
            raise CannotRun(both, hint="give both the same shape")
        if not _holds(buffer.dtype, own.dtype):
            raise CannotRun(both, hint="a reference needs the same dtypes, or wider ones")


def _has_same_elements(one: Buffer, other: Buffer) -> bool:
    """A buffer with one long axis may be the other one, flattened."""
    axes = [[length for length in buffer.shape if length != 1] for buffer in (one, other)]
    return one.size == other.size and (axes[0] == axes[1] or min(map(len, axes)) <= 1)
