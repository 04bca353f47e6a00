"""Check an artifact against its recipe's calls and budget."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from kbuild.base.errors import CheckFailed, RecipeError
from kbuild.plan.artifact import Artifact, CompiledKernel, Parameter
from kbuild.plan.config import Config
from kbuild.recipe.expr import Expr, Kind
from kbuild.runtime.dtypes import DType

_KIND_NAMES = {"int": "an integer", "float": "a float", "bool": "true or false", "str": "text"}


def check_calls(config: Config, artifact: Artifact) -> list[str]:
    """Refuse a call that does not fit its kernel. Return a note for each unchecked argument."""
    by_name = dict(zip(config.kernels, artifact.kernels, strict=True))
    notes: list[str] = []
    for name, launch in config.launches:
        kernel, call = by_name[name], launch.call
        if len(call.args) != len(kernel.parameters):
            raise RecipeError(
                f"`{kernel.name}` takes {len(kernel.parameters)} argument(s),"
                f" and the recipe passes {len(call.args)}",
                call.where,
                f"it takes {', '.join(map(str, kernel.parameters)) or 'nothing'}",
            )
        for position, (arg, parameter) in enumerate(
            zip(call.args, kernel.parameters, strict=True), 1
        ):
            place = f"parameter {position} of `{kernel.name}` is {parameter}"
            notes += _check_argument(config, arg, parameter, place)
            notes += _check_members(config, artifact, config.owner(name, position - 1), arg)
    for name, expr in config.recipe.symbols.items():
        variable = artifact.layout(name).type
        place = f"the variable `{name}` holds {variable}"
        buffer = config.recipe.buffers.get(expr.text)
        if buffer and not variable.is_pointer:
            if buffer.role != "in":
                raise RecipeError(f"only an input can be copied to `{name}`", expr.where)
            variable = replace(variable, is_pointer=True)
        notes += _check_argument(config, expr, variable, place)
        notes += _check_members(config, artifact, name, expr)
    return list(dict.fromkeys(notes))


def _check_members(config: Config, artifact: Artifact, owner: str, arg: Expr) -> Iterator[str]:
    for name, expr in config.recipe.structs.get(arg.text, {}).items():
        member = artifact.layout(owner, name).type
        yield from _check_argument(config, expr, member, f"the member `{name}` is {member}")


def _same_type(dtype: DType, parameter: Parameter) -> bool:
    return parameter.dtype == dtype or (parameter.element == "char" and dtype.name == "u8")


def _check_argument(config: Config, arg: Expr, parameter: Parameter, place: str) -> Iterator[str]:
    """Refuse `arg` unless `parameter`, which `place` describes, takes it. Yield any note."""
    recipe = config.recipe
    declared = recipe.buffers.get(arg.text) or recipe.scalars.get(arg.text)
    is_buffer = arg.text in recipe.buffers
    hint = "check the order of the arguments"
    if not parameter.is_pointer and not parameter.dtype:
        hint = "give its members in `structs`, and pass that by its name"
    if arg.text in recipe.tensor_maps:
        what = "a tensor map"
        hint = "declare it `const __grid_constant__ kb::TensorMap`"
        fits = parameter.can_be_tensor_map
    elif arg.text in recipe.structs:
        what = "a struct"
        fits = not parameter.is_pointer
    elif declared:
        dtype = config.dtype(declared)
        what = f"{dtype}[{', '.join(map(str, declared.shape or ()))}]" if is_buffer else str(dtype)
        if is_buffer == parameter.is_pointer and parameter.dtype:
            hint = f"declare it as {parameter.dtype}, or change the kernel"
        if is_buffer and parameter.is_pointer and parameter.dtype is None:
            yield f"the type of `{arg}` ({what}) cannot be checked: {place}"
            return
        fits = is_buffer == parameter.is_pointer and _same_type(dtype, parameter)
    else:
        kind = config.kind(arg)
        what = _KIND_NAMES[kind]
        fits = _takes_expression(parameter, arg, kind)
    if not fits:
        raise RecipeError(f"`{arg}` is {what}, but {place}", arg.where, hint)


def _takes_expression(parameter: Parameter, arg: Expr, kind: Kind) -> bool:
    if parameter.is_pointer:
        return arg.text == "0"  # a null pointer
    if parameter.dtype is None:
        return False
    is_integer_literal = kind == "int" and not arg.names
    wanted = parameter.dtype.kind
    return wanted == kind or (kind == "bool" and wanted == "int") or is_integer_literal


def check_budget(
    config: Config, kernels: Sequence[CompiledKernel], explain: Callable[[CompiledKernel], str]
) -> None:
    """Refuse a kernel that is over budget. `explain` says where a kernel uses local memory."""
    scope = config.scope()
    for resource, expr in config.recipe.budget.items():
        scope.need_known(expr, "in a budget")
        if resource == "occupancy":
            _check_constant_launches(config, kernels)
            continue
        limit = scope.integer(expr, f"the budget for {resource}")
        for kernel in kernels:
            if (used := getattr(kernel, resource)) > limit:
                what = resource.replace("_", " ")
                message = f"`{kernel.name}` uses {used} {what}, over its budget of {limit}"
                if resource in ("spill_bytes", "stack_bytes"):
                    message = f"{message}\n{explain(kernel)}".rstrip()
                raise CheckFailed(message, expr.where)


def _check_constant_launches(config: Config, kernels: Sequence[CompiledKernel]) -> None:
    """Check occupancy where no case can change the block. The planner checks it for the rest."""
    from kbuild.plan.planner.resources import check_constant_occupancy

    by_name = dict(zip(config.kernels, kernels, strict=True))
    for name, launch in config.launches:
        check_constant_occupancy(config, by_name[name], launch)
