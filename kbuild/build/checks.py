"""Check an artifact against its recipe's calls and budget."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from kbuild.base.errors import CheckFailed, RecipeError
from kbuild.build.textures import refuse_textures
from kbuild.plan.artifact import LIBRARY_TYPES, Artifact, CompiledKernel, Parameter, member_owner
from kbuild.plan.config import Config
from kbuild.recipe.expr import Expr, Kind
from kbuild.recipe.model import Arg
from kbuild.runtime.dtypes import DType

_KIND_NAMES = {"int": "an integer", "float": "a float", "bool": "true or false", "str": "text"}
_ACQUIRE = "fence.proxy.tensormap::generic.acquire"


class _Place(NamedTuple):
    """A parameter, a variable, a struct's member or an array's item."""

    type: Parameter
    owner: str  # under which the artifact has its members' layouts, if it holds a struct
    lead: str  # what a message says ahead of its type, such as "the member `x` is"
    is_in_table: bool = False  # If so, it is in global memory.

    def __str__(self) -> str:
        return f"{self.lead} {self.type}"


def check_calls(config: Config, artifact: Artifact) -> list[str]:
    """Refuse a call that does not fit its kernel. Return a note for each unchecked argument."""
    by_name = dict(zip(config.kernels, artifact.kernels, strict=True))
    checker = _ArgumentChecker(config, artifact)
    for name, launch in config.launches:
        kernel, call = by_name[name], launch.call
        refuse_textures(artifact, kernel, call.where)
        if len(call.args) != len(kernel.parameters):
            raise RecipeError(
                f"`{kernel.name}` takes {len(kernel.parameters)} argument(s),"
                f" and the recipe passes {len(call.args)}",
                call.where,
                f"it takes {', '.join(map(str, kernel.parameters)) or 'nothing'}",
            )
        for position, (arg, parameter) in enumerate(zip(call.args, kernel.parameters, strict=True)):
            lead = f"parameter {position + 1} of `{kernel.name}` is"
            checker.check(arg, _Place(parameter, config.owner(name, position), lead))
    for name, expr in config.recipe.symbols.items():
        checker.check_variable(name, expr)
    return list(dict.fromkeys(checker.notes))


class _ArgumentChecker:
    """Refuses an argument that its place does not take, and notes one that it cannot check."""

    def __init__(self, config: Config, artifact: Artifact) -> None:
        self._config = config
        self._recipe = config.recipe
        self._artifact = artifact
        self.notes: list[str] = []

    def check_variable(self, name: str, arg: Expr) -> None:
        place = _Place(self._artifact.layout(name).type, name, f"the variable `{name}` holds")
        buffer = self._recipe.buffers.get(arg.text)
        if buffer is None or place.type.is_pointer:
            self.check(arg, place)
        elif buffer.role == "in":
            self._check_declared(arg, buffer, replace(place.type, is_pointer=True), place)
        else:
            raise RecipeError(f"only an input can be copied to `{name}`", arg.where)

    def check(self, arg: Expr, place: _Place) -> None:
        recipe = self._recipe
        if arg.text in recipe.arrays:
            self._check_array(arg, place)
        elif arg.text in recipe.structs:
            self._check_struct(arg, place)
        elif arg.text in recipe.tensor_maps:
            self._check_tensor_map(arg, place)
        elif declared := recipe.buffers.get(arg.text) or recipe.scalars.get(arg.text):
            self._check_declared(arg, declared, place.type, place)
        elif not _takes_expression(place.type, arg, kind := self._config.kind(arg)):
            raise _misfit(arg, _KIND_NAMES[kind], place, _hint_for(place.type))

    def _check_struct(self, arg: Expr, place: _Place) -> None:
        if place.type.is_pointer and not self._artifact.item_size(place.owner):
            hint = "set one of its members, or pass 0 for a null pointer"
            raise _misfit(arg, "an empty struct", place, hint)
        is_in_table = place.is_in_table or place.type.is_pointer
        for name, expr in self._recipe.structs[arg.text].items():
            member = self._artifact.layout(place.owner, name).type
            owner = member_owner(place.owner, name)
            self.check(expr, _Place(member, owner, f"the member `{name}` is", is_in_table))

    def _check_tensor_map(self, arg: Expr, place: _Place) -> None:
        if not place.type.can_be_tensor_map:
            hint = "declare it `const __grid_constant__ kb::TensorMap`, or `const CUtensorMap*`"
            raise _misfit(arg, "a tensor map", place, hint)
        # Each call may write another map to the same address, and the copy engine caches them.
        ptx = self._artifact.ptx_bytes
        is_in_global_memory = place.is_in_table or place.type.is_pointer
        if is_in_global_memory and b".bulk.tensor" in ptx and _ACQUIRE.encode() not in ptx:
            self.notes.append(
                f"`{arg}` is in global memory, and no kernel acquires it with `{_ACQUIRE}`,"
                " so a copy may use an earlier call's tensor map"
            )

    def _check_declared(self, arg: Expr, declared: Arg, taken_as: Parameter, place: _Place) -> None:
        """Check a buffer or a scalar."""
        dtype = self._config.dtype(declared)
        is_buffer = declared.shape is not None
        if is_buffer and taken_as.is_address:
            return
        is_same_kind = is_buffer == taken_as.is_pointer
        if is_same_kind and (
            _same_type(dtype, taken_as) or (is_buffer and _carries_bytes(taken_as))
        ):
            return
        what = f"{dtype}[{', '.join(map(str, declared.shape or ()))}]" if is_buffer else str(dtype)
        if is_same_kind and _may_take(taken_as, dtype):
            self.notes.append(f"the type of `{arg}` ({what}) cannot be checked: {place}")
        elif is_same_kind and taken_as.dtype:
            raise _misfit(arg, what, place, f"declare it as {taken_as.dtype}, or change the kernel")
        else:
            raise _misfit(arg, what, place, _hint_for(taken_as))

    def _check_array(self, arg: Expr, place: _Place) -> None:
        array, parameter = self._recipe.arrays[arg.text], place.type
        is_of_maps = array.items[0].text in self._recipe.tensor_maps
        struct_size = 0
        if is_of_maps:
            what, hint = "an array of tensor maps", "declare it `const CUtensorMap*`"
            fits = parameter.can_be_tensor_map or parameter.element == "struct"
        elif array.items[0].text in self._recipe.structs:
            what, hint = "an array of structs", "it needs a parameter such as `const Params*`"
            struct_size = self._artifact.item_size(place.owner)
            fits = struct_size > 0
        elif array.is_slices:
            what = "an array of pointers"
            hint = "slices need a parameter such as `const float* const*`"
            fits = parameter.is_pointer and parameter.holds_pointers
        else:
            what = "an array"
            hint = "it needs a parameter such as `float**`, `const int*` or `float2`"
            fits = parameter.holds_pointers or parameter.element_dtype is not None
        if not fits:
            raise _misfit(arg, what, place, hint)
        item = parameter.item(is_of_maps, struct_size)
        room = parameter.size // item.size
        if not parameter.is_pointer and len(array.items) > room:
            message = f"`{arg}` has {len(array.items)} items, but {place}, with room for {room}"
            raise RecipeError(message, arg.where)
        is_in_table = place.is_in_table or parameter.is_pointer
        for expr in array.items:
            self.check(expr, _Place(item, place.owner, f"{place}, whose items are", is_in_table))


def _misfit(arg: Expr, what: str, place: _Place, hint: str) -> RecipeError:
    return RecipeError(f"`{arg}` is {what}, but {place}", arg.where, hint)


def _same_type(dtype: DType, parameter: Parameter) -> bool:
    return parameter.dtype == dtype or (parameter.element == "char" and dtype.name == "u8")


def _carries_bytes(pointer: Parameter) -> bool:
    """Return whether it points to bytes, or to a vector of integers such as `int4`."""
    own = pointer.dtype
    is_integer_vector = own and own.kind == "int" and pointer.alignment >= max(8, 2 * own.size)
    return pointer.element in ("char", "u8") or bool(is_integer_vector)


def _may_carry(pointer: Parameter, dtype: DType) -> bool:
    """Return whether kernels often hold `dtype` in this type, though it may also be a mistake."""
    own = pointer.dtype
    assert own
    if pointer.element in LIBRARY_TYPES:  # whose bits may be given as integers
        return dtype.kind == "int"
    is_narrow = dtype.size == 1 or (dtype.kind == "float" and dtype.size == 2)
    is_word = own.name.startswith("u") and own.size >= dtype.size
    is_float_vector = own.size >= 4 and pointer.alignment > own.size
    return is_narrow and (is_word or is_float_vector)


def _may_take(parameter: Parameter, dtype: DType) -> bool:
    """Return whether a buffer or a scalar of `dtype` may be right for a type that differs."""
    if parameter.dtype:
        return parameter.is_pointer and _may_carry(parameter, dtype)
    if parameter.holds_pointers:  # A buffer of floats cannot hold addresses.
        return parameter.is_pointer and dtype.kind == "int"
    # A struct by value may be a kernel's own type for a half or an fp8.
    is_narrow_float = dtype.kind == "float" and parameter.size == dtype.size <= 2
    return parameter.is_pointer or (parameter.element == "struct" and is_narrow_float)


def _hint_for(parameter: Parameter) -> str:
    if parameter.holds_pointers:
        return "list the buffers in `arrays`, and pass that by its name"
    if parameter.is_pointer and parameter.element == "struct":
        return "pass a buffer, or give its members in `structs` and pass that by its name"
    if parameter.is_pointer or parameter.dtype:
        return "check the order of the arguments"
    if parameter.element in LIBRARY_TYPES:
        return "list its real and imaginary parts in `arrays`, and pass that by its name"
    return "give its members in `structs`, and pass that by its name"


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
