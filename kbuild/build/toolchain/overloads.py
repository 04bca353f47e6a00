"""Choose among a kernel's overloads, where the text of their parameters settles it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import zip_longest

from kbuild.build.toolchain.cpp import CppVariable, KernelDeclaration, read_variable, split_list
from kbuild.plan.config import Config
from kbuild.recipe.expr import Expr


def _may_take(config: Config, arg: Expr, parameter: CppVariable, by_pointer: bool) -> bool:
    """`by_pointer` says whether a struct or a tensor map may be passed behind a pointer."""
    recipe = config.recipe
    dtype = config.known_dtypes.get(parameter.dtype.name) if parameter.dtype else None
    if arg.text in recipe.structs or arg.text in recipe.tensor_maps:
        return (by_pointer or not parameter.is_pointer) and (dtype is None or parameter.lanes > 1)
    if arg.text == "0" or arg.text in recipe.arrays:  # Each may be a value or a pointer.
        return True
    is_buffer = arg.text in recipe.buffers
    if dtype is None:  # The type may be an alias of any other, even of a pointer.
        return is_buffer or not parameter.is_pointer
    if parameter.is_pointer != is_buffer:
        return False
    if declared := recipe.buffers.get(arg.text) or recipe.scalars.get(arg.text):
        return config.dtype(declared) == dtype
    return config.kind(arg) in (dtype.kind, "bool")


def _parameters(declaration: KernelDeclaration, template_args: Sequence[str]) -> list[CppVariable]:
    """Return the declaration's parameters, with the template arguments filled in."""
    given = {}
    for text, argument in zip_longest(declaration.template_parameters, template_args, fillvalue=""):
        head, _, default = text.partition("=")
        if head and (argument or default):
            given[head.split()[-1]] = argument or default.strip()
    return [
        read_variable(re.sub(r"\w+", lambda word: given.get(word[0], word[0]), text))
        for text in declaration.parameters
    ]


def resolve(config: Config, kernel: str, declarations: Sequence[KernelDeclaration]) -> str:
    """Return `kernel`, with its parameters' types if just one of its overloads fits the call.

    A host function of the same name is an overload too, and never fits.
    """
    name, bracket, template_args = kernel.removeprefix("::").partition("<")
    overloads = [d for d in declarations if d.name == name and d.is_template == bool(bracket)]
    if not overloads or kernel.endswith(")"):
        return kernel
    given = split_list(template_args[:-1])
    if len({d.parameters for d in overloads}) == 1:
        only = overloads[0]
        if not only.shares_name or any("..." in text for text in only.parameters):
            return kernel
        return f"{kernel}({', '.join(each.type for each in _parameters(only, given))})"
    args = next(launch.call.args for own, launch in config.launches if own == kernel)
    signatures = [_parameters(each, given) for each in overloads]

    def fitting(by_pointer: bool) -> set[str]:
        return {
            ", ".join(parameter.type for parameter in parameters)
            for parameters in signatures
            if len(parameters) == len(args)
            and all(
                _may_take(config, arg, parameter, by_pointer)
                for arg, parameter in zip(args, parameters, strict=True)
            )
        }

    found = fitting(by_pointer=False) or fitting(by_pointer=True)
    return f"{kernel}({found.pop()})" if len(found) == 1 else kernel
