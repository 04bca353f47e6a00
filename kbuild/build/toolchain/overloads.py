"""Choose among a kernel's overloads, where the text of their parameters settles it."""

from __future__ import annotations

import re
from collections.abc import Sequence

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
    names = [read_variable(text).name for text in declaration.template_parameters]
    given = dict(zip(names, template_args, strict=False))
    return [
        read_variable(re.sub(r"\w+", lambda word: given.get(word[0], word[0]), text))
        for text in declaration.parameters
    ]


def resolve(config: Config, kernel: str, declarations: Sequence[KernelDeclaration]) -> str:
    """Return `kernel`, with its parameters' types if just one of its overloads fits the call."""
    name, bracket, template_args = kernel.removeprefix("::").partition("<")
    overloads = [d for d in declarations if d.name == name and d.is_template == bool(bracket)]
    if len({d.parameters for d in overloads}) < 2 or kernel.endswith(")"):
        return kernel
    args = next(launch.call.args for own, launch in config.launches if own == kernel)
    signatures = [_parameters(each, split_list(template_args[:-1])) for each in overloads]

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
