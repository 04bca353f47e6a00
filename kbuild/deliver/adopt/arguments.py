"""Turn a kernel's parameters, and the `__constant__` data that it reads, into arguments."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from tree_sitter import Node

from kbuild.build.toolchain.cpp import CppVariable, read_variable
from kbuild.deliver.adopt import kernel_text, syntax
from kbuild.deliver.adopt.draft import Descriptor, Draft, DraftArgument
from kbuild.deliver.adopt.host_library import MOST_AXES
from kbuild.deliver.adopt.host_values import HostValue, Pointer, Record, Tensor, is_constant
from kbuild.deliver.adopt.layout_arrays import LayoutArrays
from kbuild.deliver.adopt.source_index import SourceIndex, plain_type, with_type
from kbuild.deliver.adopt.syntax import Declared, Function
from kbuild.plan.artifact import ADDRESS_TYPES

_MOST_LISTED = 16  # elements of an array in a struct
_FEW_MEMBERS = 10  # A struct with more gets only those that the kernel names.
_MOST_DEPTH = 4  # of structs within structs

# The members in which torch's structs keep a tensor's pointer, sizes and strides.
_ACCESSOR = ("data_", "sizes_", "strides_")
_TENSOR_INFO = ("data", "sizes", "strides")
_COUNT = re.compile(r"(?i)(m_|_)?(size|count|len|length|n|numel|num_?elem\w*)_?")
_TORCH_STRUCT = re.compile(
    r"[\w:]*(PackedTensorAccessor\d*|detail::TensorInfo) ?<([^,]+),([^,]+).*>"
)


@dataclass(frozen=True)
class _Member:
    """A parameter or a variable, or a part of one."""

    variable: CppVariable
    extents: tuple[Node | None, ...]
    wanted_name: str
    value: HostValue
    position: int | None  # of its parameter
    path: str = ""  # such as `size.x` or `strides[0]`
    owners: tuple[str, ...] = ()  # the types of the structs that it is in


class ArgumentDrafter:
    """Collects a draft's `args` and `structs`, as it is shown one C++ variable after another."""

    def __init__(
        self,
        draft: Draft,
        index: SourceIndex,
        kernel: Function,
        types: Mapping[str, str | CppVariable],
        constant: Callable[[Node | None], int | None],
    ) -> None:
        """`types` gives a variant's name or a fixed type for each of the template's types."""
        self._draft = draft
        self._index = index
        self._kernel = kernel
        self._types = types
        self._constant = constant
        self._local_types = kernel_text.aliases(kernel)
        operators = (name for name in index.functions if name.startswith("operator"))
        users = [kernel, *(f for name in operators for f in index.functions[name])]
        self._words = set().union(*(index.words_used_by(f) for f in users if f.is_for_device))
        self.layouts = LayoutArrays(draft, self._words)
        self.scalars: list[tuple[DraftArgument, HostValue]] = []  # with what the host passes
        self.tensors: list[tuple[DraftArgument, Tensor]] = []
        self.arrays: list[tuple[DraftArgument, tuple[Node | None, ...]]] = []  # with their extents
        self.spans: list[tuple[DraftArgument, str]] = []  # with the scalars that count them

    def add_parameter(self, position: int, declared: Declared, value: HostValue) -> str:
        """Return the name that the recipe passes for a kernel's parameter."""
        is_pointer = declared.variable.is_pointer or bool(declared.extents)  # An array decays.
        variable = replace(declared.variable, is_pointer=is_pointer)
        is_address = not is_pointer and variable.base.rpartition("::")[2] in ADDRESS_TYPES
        if is_address and (target := kernel_text.cast_type(self._kernel, declared.name)):
            variable = replace(variable, base=target, is_pointer=True, is_const=False)
        if declared.variable.is_pointer and declared.extents:
            variable = replace(variable, base=f"{variable.base}*")
        member = _Member(variable, (), declared.name, value, position)
        if self._points_to_one_struct(member):
            member = replace(member, variable=replace(variable, is_pointer=False))
        return self._named(member)

    def _points_to_one_struct(self, member: _Member) -> bool:
        variable, dtype, _ = self._pointee(member)
        is_mixed = dtype is None and bool(self._index.members(variable.base))
        is_single = kernel_text.is_only_dereferenced(self._kernel, member.wanted_name)
        return member.variable.is_pointer and is_mixed and is_single

    def add_symbol(self, declared: Declared) -> str:
        """Return the name of the argument or the struct that gives a variable its value."""
        member = _Member(declared.variable, (), declared.name, None, None)
        if not declared.extents:
            return self._named(member)
        argument = self._add(replace(member, variable=replace(member.variable, is_pointer=True)))
        argument.is_const, argument.remark = True, "copied to __constant__ memory"
        self.arrays.append((argument, declared.extents))
        return argument.name

    def _named(self, member: _Member) -> str:
        value = self._value(member)
        if isinstance(value, str):
            return value
        is_taken = any(each.name == member.wanted_name for each in self._draft.buffers)
        name = self._draft.new_name(member.wanted_name + ("_struct" if is_taken else ""))
        self._draft.structs[name] = value
        return name

    def _resolve(self, variable: CppVariable) -> tuple[CppVariable, str | None]:
        """Return the variable with its type written out, and its dtype if it has one."""
        if alias := self._local_types.get(variable.base):
            variable = with_type(variable, read_variable(f"{alias} unnamed"))
        owner, colons, inner = variable.base.partition("::")
        if colons and isinstance(traits := self._types.get(owner), CppVariable):
            variable = replace(variable, base=f"{traits.base}::{inner}")
        meaning = self._types.get(variable.base)
        if isinstance(meaning, str):
            return variable, meaning
        variable = self._index.resolve(with_type(variable, meaning) if meaning else variable)
        return variable, variable.dtype.name if variable.dtype else None

    def _value(self, member: _Member) -> object:
        """Return an argument's name, a list for an array, or a table for a struct or a vector."""
        variable, dtype = self._resolve(member.variable)
        if layout := self._layout(member, variable):
            return layout
        if member.extents:
            return self._elements(member)
        if variable.is_pointer and (row := self._row_pointer(member.variable)):
            buffer = self._add(replace(member, variable=row, value=None))
            buffer.table = self._draft.new_name(f"{buffer.name}_pointers")
            return buffer.table
        if variable.is_pointer or (dtype and variable.lanes == 1):
            return self._add(member).name
        if match := _TORCH_STRUCT.fullmatch(variable.base):
            return self._torch_struct(member, *match.groups())
        if variable.dtype and not variable.dtype.is_storage_only:  # fp8 vectors have no x and y
            lane = plain_type(variable.dtype.ctype)
            fields = [Declared(replace(lane, name=axis)) for axis in "xyzw"[: variable.lanes]]
            prefix = f"{member.wanted_name}_"
        else:
            fields = self._index.members(variable.base) if len(member.owners) < _MOST_DEPTH else []
            prefix = ""
        if described := self._described_struct(member, variable.base, fields):
            return described
        if span := self._span(member, variable.base, fields):
            return span
        if not fields and not self._index.is_struct(variable.base):
            if member.position is not None:  # The compiler will tell what it is.
                return self._add(replace(member, value=None)).name
            self._draft.ask_for_struct(member.wanted_name, variable.base)
        if len(fields) > _FEW_MEMBERS:  # Several kernels share it, and each uses a part.
            fields = [each for each in fields if each.name in self._words] or fields
        given = member.value.members if isinstance(member.value, Record) else {}
        return {
            each.name: self._value(
                _Member(
                    each.variable,
                    each.extents,
                    self._member_name(member, prefix + each.name),
                    given.get(each.name),
                    member.position,
                    f"{member.path}.{each.name}".lstrip("."),
                    (*member.owners, variable.base),
                )
            )
            for each in fields
        }

    def _layout(self, member: _Member, variable: CppVariable) -> list[str] | str | None:
        """Return the items of an array of sizes or strides, or its name if it is pointed to."""
        is_integer = variable.dtype and variable.dtype.kind == "int" and variable.lanes == 1
        is_array = len(member.extents) + variable.is_pointer == 1
        items = self.layouts.items(member.variable.name) if is_integer and is_array else None
        if not items or member.extents:
            return items
        name = self._draft.new_name(member.wanted_name)
        self._draft.arrays[name] = items
        return name

    def _row_pointer(self, variable: CppVariable) -> CppVariable | None:
        """Return the `T*` of a `T**`."""
        if variable.base.count("*") == 1 and variable.base.endswith("*"):
            return replace(variable, base=variable.base.removesuffix("*"))
        item = self._resolve(replace(variable, is_pointer=False))[0]
        return item if variable.is_pointer and item.is_pointer and "*" not in item.base else None

    def _member_name(self, struct: _Member, name: str) -> str:
        """A member whose name is taken is named after its struct too."""
        if all(each.name != name for each in self._draft.arguments):
            return name
        return f"{struct.wanted_name}_{name.strip('_')}"

    def _span(self, member: _Member, struct: str, fields: list[Declared]) -> object:
        """Return the members of a struct that has only a pointer and its number of elements."""
        pointers = [each for each in fields if self._resolve(each.variable)[0].is_pointer]
        counts = [each for each in fields if _COUNT.fullmatch(each.name) and not each.extents]
        if (len(fields), len(pointers), len(counts)) != (2, 1, 1) or pointers == counts:
            return None
        given = member.value.members if isinstance(member.value, Record) else {}

        def add(field: Declared, name: str) -> DraftArgument:
            path, owners = f"{member.path}.{field.name}".lstrip("."), (*member.owners, struct)
            value = given.get(field.name)
            return self._add(
                _Member(field.variable, (), name, value, member.position, path, owners)
            )

        buffer = add(pointers[0], member.wanted_name)
        count = add(counts[0], f"{member.wanted_name}_{counts[0].name.strip('_')}")
        self.spans.append((buffer, count.name))
        return {pointers[0].name: buffer.name, counts[0].name: count.name}

    def _torch_struct(self, member: _Member, kind: str, element: str, second: str) -> object:
        """Return the members of an accessor or a TensorInfo, over a new buffer."""
        is_accessor = "Accessor" in kind
        data, sizes, strides = _ACCESSOR if is_accessor else _TENSOR_INFO
        rank = self._constant(syntax.expression(second)) if is_accessor else None
        pointer = replace(plain_type(element), name=data, is_pointer=True)
        descriptor = Descriptor({}, sizes, strides)
        tensor = self._add_described(member, pointer, descriptor, rank or 1)
        if not is_accessor:
            descriptor.members["dims"] = len(tensor.likely_shape() or ())
        return descriptor.members

    def _described_struct(self, member: _Member, struct: str, fields: list[Declared]) -> object:
        """Return the members of a struct that has only a pointer, its sizes and its strides."""
        pointers = [each for each in fields if self._resolve(each.variable)[0].is_pointer]
        arrays = [each for each in fields if len(each.extents) == 1]
        sizes = [each for each in arrays if re.search("(?i)size|shape|dim|extent", each.name)]
        strides = [each for each in arrays if re.search("(?i)stride", each.name)]
        if (len(fields), len(pointers), len(sizes), len(strides)) != (3, 1, 1, 1):
            return None
        rank = self._constant(sizes[0].extents[0])
        if not rank or rank > MOST_AXES:
            return None
        descriptor = Descriptor({}, sizes[0].name, strides[0].name)
        inside = replace(member, owners=(*member.owners, struct))
        self._add_described(inside, pointers[0].variable, descriptor, rank)
        return descriptor.members

    def _add_described(
        self, struct: _Member, pointer: CppVariable, descriptor: Descriptor, rank: int
    ) -> Tensor:
        given = struct.value.target if isinstance(struct.value, Pointer) else struct.value
        tensor = given if isinstance(given, Tensor) else Tensor(struct.wanted_name)
        tensor.set_rank(rank)
        path = f"{struct.path}.{pointer.name}".lstrip(".")
        buffer = self._add(replace(struct, variable=pointer, value=Pointer(tensor), path=path))
        buffer.descriptor = descriptor
        descriptor.members[pointer.name] = buffer.name
        return tensor

    def _pointee(self, member: _Member) -> tuple[CppVariable, str | None, int]:
        """Return a variable's type, its dtype, and the number of elements in what it points to."""
        variable, dtype = self._resolve(member.variable)
        if variable.base == "void" and member.position is not None:
            parameter = self._kernel.parameters[member.position].name
            cast = kernel_text.cast_type(self._kernel, f"{parameter}.{member.path}".rstrip("."))
            given = member.value.element if isinstance(member.value, Pointer) else None
            if cast or (given and given.choices):
                base = cast or (given.choices[0].base if given else "")
                variable, dtype = self._resolve(replace(variable, base=base))
        if dtype is None and (fields := self._index.members(variable.base)):
            # A struct whose members have one type, such as a point, is a vector of that.
            types = [self._resolve(each.variable) for each in fields]
            counts = [math.prod(self._constant(n) or 0 for n in each.extents) for each in fields]
            is_plain = all(counts) and not any(each.is_pointer for each, _ in types)
            if is_plain and len({each for _, each in types}) == 1:
                lanes = sum(n * each.lanes for n, (each, _) in zip(counts, types, strict=True))
                return variable, types[0][1], lanes
        return variable, dtype, variable.lanes

    def _elements(self, array: _Member) -> list[object]:
        count = self._constant(array.extents[0])
        if count is None or count > _MOST_LISTED:
            self._draft.guesses.append(f"list the elements of `{array.path}` in `structs`")
            return []
        element = replace(array, extents=array.extents[1:], value=None)
        return [
            self._value(
                replace(element, wanted_name=f"{array.wanted_name}{i}", path=f"{array.path}[{i}]")
            )
            for i in range(count)
        ]

    def _add(self, member: _Member) -> DraftArgument:
        variable, dtype, lanes = self._pointee(member)
        type_names = (member.variable.base, variable.type, variable.base)
        argument = DraftArgument(
            self._draft.new_name(member.wanted_name),
            dtype or ("u8" if variable.is_pointer else "i32"),
            variable.is_pointer,
            lanes,
            variable.is_const,
            is_complex=any("complex" in each.lower() for each in type_names),
            place=None if member.position is None else (member.position, member.path),
        )
        if dtype is None:
            verb = "points to" if variable.is_pointer else "is"
            argument.guess = f"it {verb} `{variable.base}`; give its real dtype"
            argument.unknown_type = variable.base
        # The text may have several aliases of one name, so the compiler checks what one stands for.
        is_alias = member.variable.base.rpartition("::")[2] in self._index.aliases
        if is_alias and member.variable.base not in self._types and variable.base != "void":
            argument.unknown_type = " in ".join((variable.base, *member.owners))
        self._draft.arguments.append(argument)
        if not variable.is_pointer:
            is_open_choice = self._index.is_enum(member.variable.base) and not is_constant(
                member.value
            )
            self.scalars.append((argument, 0 if is_open_choice else member.value))
        elif isinstance(member.value, Pointer) and member.value.target:
            self.tensors.append((argument, member.value.target))
        return argument
