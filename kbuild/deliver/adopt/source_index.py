"""What a `.cu` file and its repository's headers declare."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tree_sitter import Node

from kbuild.build.toolchain.cpp import CppVariable, base_type, split_list
from kbuild.deliver.adopt import syntax
from kbuild.deliver.adopt.preprocess import preprocess
from kbuild.deliver.adopt.syntax import Declared, Function, items, part, text_of

_MOST_ALIASES = 8  # that are followed in a row
_TYPE_DEFINITIONS = (
    *("struct_specifier", "class_specifier", "enum_specifier"),
    *("type_definition", "alias_declaration"),
)
_LIBRARY_TYPES = {
    **dict.fromkeys(("at::Half", "c10::Half", "torch::Half", "cutlass::half_t"), "__half"),
    **dict.fromkeys(("at::BFloat16", "c10::BFloat16", "cutlass::bfloat16_t"), "__nv_bfloat16"),
    **dict.fromkeys(("c10::Float8_e4m3fn", "cutlass::float_e4m3_t"), "__nv_fp8_e4m3"),
    **dict.fromkeys(("c10::Float8_e5m2", "cutlass::float_e5m2_t"), "__nv_fp8_e5m2"),
    "signed char": "int8_t",
}


@dataclass(frozen=True)
class Call:
    """A call of a function, or a launch of a kernel."""

    index: SourceIndex
    caller: Function
    node: Node

    @property
    def callee(self) -> tuple[str, list[Node]]:
        return syntax.split_name(part(self.node, "function"))

    @property
    def arguments(self) -> list[Node]:
        return items(part(self.node, "arguments"))

    @property
    def is_api_launch(self) -> bool:
        return self.callee[0] == "cudaLaunchKernel" and len(self.arguments) >= 4

    @property
    def shape(self) -> list[Node]:
        """What stands between `<<<` and `>>>`."""
        if self.is_api_launch:
            return [*self.arguments[1:3], *self.arguments[4:]]
        return items(next((n for n in items(self.node) if n.type == "kernel_call_syntax"), None))


class SourceIndex:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.source = preprocess(path)
        self.functions: dict[str, list[Function]] = defaultdict(list)
        self.kernels: list[Function] = []
        self.constants: dict[str, Node | int] = {}  # the values of const variables and enumerators
        self.symbols: dict[str, Declared] = {}  # the `__constant__` data that the host must set
        self.aliases: dict[str, CppVariable] = {}
        self._enums: set[str] = set()
        # The template arguments of each `template void f<float>(...);`, by the function's name.
        self.instantiations: dict[str, list[list[Node]]] = defaultdict(list)
        self._alias_parameters: dict[str, list[str]] = {}
        self._structs: dict[str, Node] = {}
        self._namespaces: dict[str, list[str]] = {}  # of each type that no class encloses
        self._local_types: set[str] = set()  # the template parameters and aliases of classes
        pending = [syntax.parse(self.source.text)]
        while pending:
            node = pending.pop()
            self._add(node)
            if node.type != "function_definition":
                pending += reversed(node.named_children)

    def _add(self, node: Node) -> None:
        name = text_of(part(node, "name"))
        is_only_named = node.type.endswith("_specifier") and not part(node, "body")
        if node.type in _TYPE_DEFINITIONS and not is_only_named and not syntax.is_in_class(node):
            names = [each.name for each in syntax.declared_by(node)] if not name else [name]
            self._namespaces.update(dict.fromkeys(names, syntax.namespaces_of(node)))
        elif node.type in _TYPE_DEFINITIONS and not is_only_named:
            self._local_types.update([name] if name else (d.name for d in syntax.declared_by(node)))
        elif node.type.endswith("type_parameter_declaration"):
            self._local_types.add(syntax.template_parameter(node).name)
        if node.type == "function_definition" and (function := Function.of(node)):
            self.functions[function.name].append(function)
            is_new = all(function.declaration != each.declaration for each in self.kernels)
            if function.is_kernel and is_new and not function.specialised_for:
                self.kernels.append(function)
        elif node.type in ("declaration", "field_declaration"):
            self._add_variables(node)
        elif node.type == "template_instantiation":
            name, arguments = syntax.split_name(part(part(node, "declarator"), "declarator"))
            if arguments:
                self.instantiations[name].append(arguments)
        elif node.type == "type_definition":
            for declared in syntax.declared_by(node):
                if text_of(part(node, "type")).startswith("enum"):
                    self.aliases[declared.name] = plain_type("int")
                    self._enums.add(declared.name)
                elif body := part(part(node, "type"), "body"):
                    self._structs[declared.name] = body
                else:
                    self.aliases[declared.name] = declared.variable
        elif node.type == "alias_declaration" and (meaning := part(node, "type")):
            self.aliases[name] = syntax.declared_by(meaning)[0].variable
            if parameters := syntax.template_nodes(node):
                self._alias_parameters[name] = [
                    syntax.template_parameter(n).name for n in parameters
                ]
        elif node.type in ("struct_specifier", "class_specifier") and (body := part(node, "body")):
            self._structs.setdefault(name, body)
        elif node.type == "enum_specifier" and part(node, "body"):
            self.aliases[name] = plain_type(text_of(part(node, "base")) or "int")
            self._enums.add(name)
            for position, each in enumerate(items(part(node, "body"))):
                self.constants[text_of(part(each, "name"))] = part(each, "value") or position

    def _add_variables(self, node: Node) -> None:
        marks = {text_of(each) for each in node.children}
        for declared in syntax.declared_by(node):
            if declared.value and marks & {"const", "constexpr"}:
                self.constants.setdefault(declared.name, declared.value)
            elif "__constant__" in marks and declared.name and not declared.value:
                self.symbols["::".join((*syntax.namespaces_of(node), declared.name))] = declared

    def resolve(self, variable: CppVariable) -> CppVariable:
        """Return `variable` with any alias in its type written out."""
        for _ in range(_MOST_ALIASES):
            if variable.base in _LIBRARY_TYPES:
                return replace(variable, base=_LIBRARY_TYPES[variable.base])
            inner = self._meaning(variable.base)
            if variable.dtype or inner is None:
                break
            variable = with_type(variable, inner)
        return variable

    def _meaning(self, spelled: str) -> CppVariable | None:
        """Return what an alias stands for, with the arguments of an alias template put in."""
        name = _last_name(spelled) if spelled.endswith(">") else spelled.rpartition("::")[2]
        meaning = self.aliases.get(name)
        if meaning is None or name not in self._alias_parameters:
            return meaning
        given = dict(zip(self._alias_parameters[name], _arguments(spelled), strict=False))
        return replace(meaning, base=with_words(meaning.base, lambda word: given.get(word, word)))

    def qualified(self, spelled: str) -> str:
        """Return a type as it is spelled outside all namespaces."""
        return with_words(spelled, lambda word: "::".join((*self._namespaces.get(word, ()), word)))

    def is_local_type(self, name: str) -> bool:
        """Return whether a type's name means something only within a class or a template."""
        return name in self._local_types and name not in self._namespaces

    def is_enum(self, name: str) -> bool:
        return _last_name(name) in self._enums

    def is_struct(self, name: str) -> bool:
        return _last_name(name) in self._structs

    def members(self, struct: str) -> list[Declared]:
        """Return the data members of a struct, or none if the text does not define it."""
        body = self._structs.get(_last_name(struct))
        parameters = syntax.template_nodes(body.parent) if body and body.parent else []
        names = (syntax.template_parameter(each).name for each in parameters)
        given = dict(zip(names, _arguments(struct), strict=False))
        return [
            _instantiated(declared, given) if given else declared
            for field in items(body)
            if field.type == "field_declaration"
            and not any(
                n.type in ("storage_class_specifier", "function_declarator")
                for n in syntax.walk(field)
            )
            for declared in syntax.declared_by(field)
            if declared.name
        ]

    def words_used_by(self, function: Function) -> set[str]:
        """Return the names in a function, and in the functions and constants that it uses."""
        found: set[str] = set()
        pending = list(function.words)
        while pending:
            word = pending.pop()
            if word not in found:
                found.add(word)
                for each in self.functions.get(word, ()):
                    pending += each.words
                if isinstance(value := self.constants.get(word), Node):
                    pending += syntax.words_in(value)
        return found

    def depth_of_calls(self, kernel: Function) -> int:
        """Return 1 if the file launches a kernel, and 2 if it also calls the launching function."""
        return max((1 + bool(self.calls_of(c.caller)) for c in self.calls_of(kernel)), default=0)

    def calls_of(self, callee: Function) -> list[Call]:
        """Return its calls or launches, including those through a pointer to a kernel."""
        direct: list[Call] = []
        indirect: list[Call] = []
        known = {*self.functions, "cudaLaunchKernel"}
        for caller in (each for group in self.functions.values() for each in group):
            if caller == callee or caller.is_kernel:
                continue
            helpers = (each for word in caller.words for each in self.functions.get(word, ()))
            if callee.name not in caller.words and not (
                callee.is_kernel and any(callee.name in each.words for each in helpers)
            ):
                continue
            for node in syntax.walk(caller.body):
                call = Call(self, caller, node)
                if call.is_api_launch and callee.name in syntax.words_in(call.arguments[0]):
                    direct.append(call)
                if node.type != "call_expression" or not callee.takes(len(call.arguments)):
                    continue
                if bool(call.shape) == callee.is_kernel and call.callee[0] == callee.name:
                    direct.append(call)
                elif call.shape and callee.is_kernel and call.callee[0] not in known:
                    indirect.append(call)
        return direct or indirect


def _last_name(spelled: str) -> str:
    return spelled.partition("<")[0].rpartition("::")[2].strip()


def _arguments(spelled: str) -> list[str]:
    return split_list(spelled.partition("<")[2].removesuffix(">"))


def with_words(text: str, replacement: Callable[[str], str]) -> str:
    """Replace each name in some C++, except those that follow a `::`."""
    return re.sub(r"(?<![\w:])\w+", lambda word: replacement(word[0]), text)


def _instantiated(member: Declared, given: Mapping[str, str]) -> Declared:
    """Put a struct's template arguments into a member's type and extents."""

    def filled(text: str) -> str:
        return with_words(text, lambda word: given.get(word, word))

    variable = replace(member.variable, base=base_type(filled(member.variable.base)))
    extents = tuple(syntax.expression(filled(text_of(each))) for each in member.extents)
    return Declared(variable, extents, member.value)


def plain_type(name: str) -> CppVariable:
    return CppVariable("", name, base_type(name), False, False, (), "")


def with_type(variable: CppVariable, meaning: CppVariable) -> CppVariable:
    """Return `variable`, whose type's name stands for the type of `meaning`."""
    is_const = meaning.is_const or (variable.is_const and not meaning.is_pointer)
    is_pointer = variable.is_pointer or meaning.is_pointer
    return replace(variable, base=meaning.base, is_pointer=is_pointer, is_const=is_const)
