"""Which of a name's overloads a call means, where their parameters' text makes that plain."""

from __future__ import annotations

import re
from collections.abc import Sequence

from kbuild.build.toolchain.cpp import CppVariable, KernelDeclaration, read_variable, split_list
from kbuild.plan.config import Config
from kbuild.recipe.expr import Expr


def _may_take(config: Config, arg: Expr, parameter: CppVariable) -> bool:
    recipe, dtype = config.recipe, parameter.dtype
    declared = recipe.buffers.get(arg.text) or recipe.scalars.get(arg.text)
    if arg.text in recipe.structs or arg.text in recipe.tensor_maps:
        return not parameter.is_pointer and (dtype is None or parameter.lanes > 1)
    if dtype is None or arg.text == "0":  # an alias could hide any type
        return not parameter.is_pointer or arg.text in ("0", *recipe.buffers)
    if parameter.is_pointer != (arg.text in recipe.buffers):
        return False
    return config.dtype(declared) == dtype if declared else config.kind(arg) in (dtype.kind, "bool")


def _parameters(declaration: KernelDeclaration, template_args: Sequence[str]) -> list[CppVariable]:
    names = [read_variable(text).name for text in declaration.template_parameters]
    given = dict(zip(names, template_args, strict=False))
    return [
        read_variable(re.sub(r"\w+", lambda word: given.get(word[0], word[0]), text))
        for text in declaration.parameters
    ]


def resolve(config: Config, kernel: str, declarations: Sequence[KernelDeclaration]) -> str:
    """`kernel`, followed by the parameters of the one overload that its arguments can fit."""
    name, bracket, rest = kernel.removeprefix("::").partition("<")
    namesakes = [d for d in declarations if d.name == name and d.is_template == bool(bracket)]
    if len({d.parameters for d in namesakes}) < 2 or kernel.endswith(")"):
        return kernel
    args = next(launch.call.args for own, launch in config.launches if own == kernel)
    fitting = {
        ", ".join(parameter.type for parameter in parameters)
        for declaration in namesakes
        if len(parameters := _parameters(declaration, split_list(rest[:-1]))) == len(args)
        and all(_may_take(config, *pair) for pair in zip(args, parameters, strict=True))
    }
    return f"{kernel}({fitting.pop()})" if len(fitting) == 1 else kernel
