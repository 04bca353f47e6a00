"""Turn a kernel's parameters, and the `__constant__` data that it reads, into arguments."""

from __future__ import annotations

import keyword
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

from kbuild.build.toolchain import cpp
from kbuild.build.toolchain.cpp import CppVariable
from kbuild.deliver.adopt.launch_site import HostCodeTranslator
from kbuild.deliver.adopt.source_index import SourceIndex
from kbuild.recipe.declarations import RESERVED
from kbuild.runtime.dtypes import DTYPES

_MOST_LISTED = 16  # elements of an array in a struct
_MOST_DEPTH = 4  # of structs within structs


class RecipeNames:
    """The names that a draft uses. Each is valid in a recipe, and unique."""

    def __init__(self) -> None:
        self.taken = {*RESERVED, *DTYPES, *keyword.kwlist}
        self.by_cpp_name: dict[str, str] = {}

    def new(self, wanted: str) -> str:
        name = re.sub(r"\W", "_", wanted, flags=re.ASCII) or "arg"
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name


@dataclass(frozen=True)
class DraftArgument:
    name: str
    dtype: str  # a dtype's name, or a variant's
    lanes: int = 1  # the elements in each of the kernel's vectors
    role: str | None = None  # None for a scalar, "" for an input, or marks such as "out zero"
    sizes: list[str] | None = None  # if the source gives them
    remark: str = ""

    @property
    def is_scalar(self) -> bool:
        return self.role is None

    @property
    def kind(self) -> str | None:
        """The kind of its dtype, or None if a variant chooses the dtype."""
        return DTYPES[self.dtype].kind if self.dtype in DTYPES else None


def _guess_role(pointer: CppVariable, body: str, is_member: bool) -> str:
    """Guess from the kernel's text whether it reads a buffer, writes it, or adds to it."""
    body = re.sub(r"\b(?:threadIdx|blockIdx|blockDim|gridDim)\.\w", "0", body)
    name = (r"\b\w+\." if is_member else r"(?<![\w.])") + rf"{re.escape(pointer.name)}\b"
    element = rf"(?:\*\s*{name}|{name}\s*\[(?:[^\[\]]|\[[^\[\]]*\])*\])"
    uses = len(re.findall(name, body))
    dereferences = len(re.findall(element, body))
    stores = len(re.findall(rf"{element}(?:\.\w+)?\s*=(?!=)", body))
    atomic_adds = len(re.findall(rf"\batomic(?:Add|Sub|Or|Inc)\w*\s*\(\s*&?\s*{name}", body))
    is_updated_or_escapes = re.search(
        rf"(?<!&)&\s*{name}|(\+\+|--)\s*{name}|{element}(\.\w+)?\s*([-+*/|&^]=|\+\+|--)", body
    )
    is_only_read = uses == dereferences and not stores and not is_updated_or_escapes
    if pointer.is_const or (uses and is_only_read):
        return ""
    if uses and atomic_adds == uses:
        return "out zero"
    return "out" if stores == uses else "inout"


class ArgumentDrafter:
    """Collects a draft's `args` and `structs`, as it is shown one C++ variable after another."""

    def __init__(
        self,
        index: SourceIndex,
        body: str,
        names: RecipeNames,
        translator: HostCodeTranslator,
        variants: Container[str],
        params: Mapping[str, list[object]],
    ) -> None:
        self.arguments: list[DraftArgument] = []
        self.structs: dict[str, object] = {}
        self.todos: list[str] = []
        self._index = index
        self._body = body
        self._names = names
        self._translator = translator
        self._variants = variants
        self._params = params

    def add_parameter(self, parameter: CppVariable) -> str:
        """Return the name that the recipe passes for a kernel's parameter."""
        is_pointer = parameter.is_pointer or bool(parameter.extents)  # An array decays.
        decayed = replace(parameter, is_pointer=is_pointer, extents=())
        return self.add_variable(self._index.resolve(decayed))

    def add_variable(self, variable: CppVariable) -> str:
        """Return the name of the argument or the struct that gives `variable` its value."""
        if variable.extents:
            return self._add_constant_array(variable)
        value = self._value(variable, variable.name, depth=0)
        if isinstance(value, str):
            return value
        name = self._names.new(variable.name)
        self.structs[name] = value
        return name

    def _dtype(self, variable: CppVariable) -> str | None:
        name = self._names.by_cpp_name.get(variable.base)
        if name and name in self._variants:
            return name
        return variable.dtype.name if variable.dtype else None

    def _add_constant_array(self, variable: CppVariable) -> str:
        dtype = self._dtype(variable)
        sizes = [self._translator.expression(size or "?") or "1" for size in variable.extents]
        if variable.lanes > 1:
            sizes.append(str(variable.lanes))
        remark = "copied to __constant__ memory"
        if dtype is None:
            remark += "; TODO: its size in bytes"
        name = self._names.new(variable.name)
        self.arguments.append(DraftArgument(name, dtype or "u8", variable.lanes, "", sizes, remark))
        return name

    def _value(self, variable: CppVariable, wanted_name: str, depth: int) -> object:
        """Return an argument's name, a list for an array, or a table for a struct or a vector."""
        if variable.extents:
            return self._elements(variable, wanted_name, depth)
        if variable.is_pointer or (self._dtype(variable) and variable.lanes == 1):
            return self._add_buffer_or_scalar(variable, wanted_name, is_member=depth > 0)
        if variable.dtype and not variable.dtype.is_storage_only:  # fp8 vectors have no x and y
            lane = cpp.read_variable(f"{variable.dtype.ctype} x")
            return {
                axis: self._value(lane, f"{wanted_name}_{axis}", depth + 1)
                for axis in "xyzw"[: variable.lanes]
            }
        members = self._index.members(variable.base) if depth < _MOST_DEPTH else []
        if not members:
            self.todos.append(f"give the members of `{variable.base}` in `structs`")
        return {member.name: self._value(member, member.name, depth + 1) for member in members}

    def _elements(self, array: CppVariable, wanted_name: str, depth: int) -> list[object]:
        count = self._translator.expression(array.extents[0] or "?") or ""
        if count in self._params:
            count = str(self._params[count][0])
        if not count.isdecimal() or int(count) > _MOST_LISTED:
            self.todos.append(f"list the elements of `{array.name}` in `structs`")
            return []
        element = replace(array, extents=array.extents[1:])
        return [self._value(element, f"{wanted_name}{i}", depth) for i in range(int(count))]

    def _add_buffer_or_scalar(
        self, variable: CppVariable, wanted_name: str, is_member: bool
    ) -> str:
        name, dtype = self._names.new(wanted_name), self._dtype(variable)
        role = _guess_role(variable, self._body, is_member) if variable.is_pointer else None
        remark = "" if dtype else f"TODO: it points to `{variable.base}`; give its real dtype"
        self.arguments.append(
            DraftArgument(name, dtype or "u8", variable.lanes, role, None, remark)
        )
        if not variable.is_pointer and not is_member:
            self._names.by_cpp_name.setdefault(variable.name, name)
        return name
