"""Take from the compiler the types that the text did not give, as those of traits and enums."""

from __future__ import annotations

import re

from kbuild.deliver.adopt.draft import Draft, DraftArgument, Input
from kbuild.deliver.adopt.recipe_text import recipe_text
from kbuild.plan.artifact import Artifact, Parameter


def correct_types(draft: Draft, artifact: Artifact) -> bool:
    """Return whether the draft has changed."""
    before = recipe_text(draft, draft.source.parent)
    for argument in [each for each in draft.arguments if each.unknown_type and each.place]:
        assert argument.place
        position, member = argument.place
        if member:
            compiled = artifact.layout(f"0:{position}", member).type
        else:
            compiled = artifact.kernels[0].parameters[position]
        if compiled.element_dtype:
            _set_dtype(draft, argument, compiled)
        elif not argument.is_buffer:
            _make_struct(draft, argument, compiled)
    return recipe_text(draft, draft.source.parent) != before


def _set_dtype(draft: Draft, argument: DraftArgument, compiled: Parameter) -> None:
    dtype = compiled.element_dtype
    assert dtype
    # A type that is computed from a variant, and equals it, probably follows it.
    words = set(re.findall(r"\w+", argument.unknown_type))
    variants = (n for n, values in draft.variants.items() if n in words and values[0] == dtype.name)
    was_right = not argument.guess and draft.dtype_of(argument) == dtype
    if not was_right or argument.dtype not in draft.variants:
        argument.dtype = next(variants, dtype.name)
    argument.unknown_type = argument.guess = ""
    if compiled.is_pointer and not argument.is_buffer:
        argument.is_buffer = True
        draft.inputs.pop(argument.name, None)
    if argument.is_buffer:
        argument.lanes = max(argument.lanes if was_right else 1, compiled.alignment // dtype.size)
    elif dtype.kind == "float":
        draft.inputs.pop(argument.name, None)
    elif dtype.kind == "bool":
        draft.inputs[argument.name] = Input(is_flag=True)
    else:
        draft.inputs.setdefault(argument.name, Input())


def _make_struct(draft: Draft, argument: DraftArgument, compiled: Parameter) -> None:
    draft.arguments.remove(argument)
    draft.inputs.pop(argument.name, None)
    if argument.name in draft.passed:
        draft.structs[argument.name] = {}
    else:
        _empty_member(draft.structs, argument.name)
    if compiled.size > 1:  # If not, it has no members, as a functor may.
        draft.ask_for_struct(argument.name, argument.unknown_type)


def _empty_member(value: object, name: str) -> None:
    """Put a struct with no members wherever `structs` has an argument's name."""
    if isinstance(value, dict):
        value.update({key: {} for key, each in value.items() if each == name})
        value = list(value.values())
    elif isinstance(value, list):
        value[:] = [{} if each == name else each for each in value]
    for each in value if isinstance(value, list) else ():
        _empty_member(each, name)
