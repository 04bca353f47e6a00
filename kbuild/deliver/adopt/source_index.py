"""What a `.cu` file and its repository's headers declare."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from kbuild.build.toolchain.cpp import CppVariable, base_type, read_variable, split_list
from kbuild.deliver.adopt import syntax
from kbuild.deliver.adopt.preprocess import preprocess
from kbuild.deliver.adopt.syntax import Declared, Function, items, part, text_of

_MOST_ALIASES = 8  # that are followed in a row
_MOST_BASES = 4  # of classes that derive from one another
_LONGEST_MEANING = 400  # of a class's member, which may double with each that it uses
_LAUNCH_FUNCTIONS = ("cudaLaunchKernel", "cudaLaunchCooperativeKernel")
_TYPE_DEFINITIONS = (
    *("struct_specifier", "class_specifier", "enum_specifier"),
    *("type_definition", "alias_declaration"),
)
_LIBRARY_TYPES = {
    **dict.fromkeys(("at::Half", "c10::Half", "torch::Half", "cutlass::half_t"), "__half"),
    **dict.fromkeys(("at::BFloat16", "c10::BFloat16", "cutlass::bfloat16_t"), "__nv_bfloat16"),
    **dict.fromkeys(("c10::Float8_e4m3fn", "cutlass::float_e4m3_t"), "__nv_fp8_e4m3"),
    **dict.fromkeys(("c10::Float8_e5m2", "cutlass::float_e5m2_t"), "__nv_fp8_e5m2"),
    **dict.fromkeys(("cuComplex", "cuFloatComplex", "cufftComplex"), "float2"),
    **dict.fromkeys(("cuDoubleComplex", "cufftDoubleComplex"), "double2"),
    "signed char": "int8_t",
}


class _Definition(NamedTuple):
    body: Node
    template_arguments: dict[str, str]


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
        return self.callee[0] in _LAUNCH_FUNCTIONS and len(self.arguments) >= 4

    @property
    def is_configured_launch(self) -> bool:
        return self.callee[0] == "cudaLaunchKernelEx" and len(self.arguments) >= 2

    @property
    def kernel(self) -> Node | None:
        """What names the kernel, if this is a launch."""
        if self.is_api_launch or self.is_configured_launch:
            return self.arguments[self.is_configured_launch]
        return part(self.node, "function") if self.shape else None

    @property
    def passed(self) -> list[Node]:
        """The arguments, without those that only configure a launch."""
        return self.arguments[2:] if self.is_configured_launch else self.arguments

    @property
    def shape(self) -> list[Node]:
        """What stands between `<<<` and `>>>`."""
        if self.is_api_launch:
            return [*self.arguments[1:3], *self.arguments[4:]]
        if self.is_configured_launch:
            config = text_of(self.arguments[0]).lstrip("& ")
            if f"{config}.gridDim" not in text_of(self.caller.body):  # Another function sets it.
                return []
            members = ["gridDim", "blockDim", *self.caller.words & {"dynamicSmemBytes"}]
            return list(filter(None, (syntax.expression(f"{config}.{each}") for each in members)))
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
        if member := self.static_member(spelled):
            return read_variable(f"{member} unnamed")
        name = _last_name(spelled) if spelled.endswith(">") else spelled.rpartition("::")[2]
        meaning = self.aliases.get(name)
        if meaning is None or name not in self._alias_parameters:
            return meaning
        given = dict(zip(self._alias_parameters[name], _arguments(spelled), strict=False))
        return replace(meaning, base=_filled(meaning.base, given))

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

    def _definitions(self, struct: str, depth: int = _MOST_BASES) -> list[_Definition]:
        """Return the bodies of a struct's bases, and then its own."""
        body = self._structs.get(_last_name(struct))
        if body is None or body.parent is None or depth == 0:
            return []
        parameters = [syntax.template_parameter(n) for n in syntax.template_nodes(body.parent)]
        given = dict(zip((each.name for each in parameters), _arguments(struct), strict=False))
        for each in parameters[len(given) :]:
            if each.default:
                given[each.name] = _filled(text_of(each.default), given)
        clauses = (each for each in items(body.parent) if each.type == "base_class_clause")
        bases = (n for each in clauses for n in items(each) if n.type != "access_specifier")
        inherited = (self._definitions(_filled(text_of(n), given), depth - 1) for n in bases)
        return [*itertools.chain(*inherited), _Definition(body, given)]

    def members(self, struct: str) -> list[Declared]:
        """Return the data members of a struct, or none if the text does not define it."""
        return [
            _instantiated(declared, given) if given else declared
            for body, given in self._definitions(struct)
            for field in items(body)
            if field.type == "field_declaration"
            and not any(
                n.type in ("storage_class_specifier", "function_declarator")
                for n in syntax.walk(field)
            )
            for declared in syntax.declared_by(field)
            if declared.name
        ]

    def static_member(self, spelled: str) -> str | None:
        """Return C++ for such as `Traits<float, 4>::kThreads`, which is a constant or a type."""
        owner, _, name = spelled.rpartition("::")
        meanings: dict[str, str] = {}
        for body, given in self._definitions(owner) if name.isidentifier() else ():
            for member in items(body):
                for each, text in _static_meanings(member):
                    meaning = _filled(text, {**meanings, **given})
                    if len(meaning) <= _LONGEST_MEANING:
                        meanings[each] = meaning
        return meanings.get(name)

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
        known = {*self.functions, *_LAUNCH_FUNCTIONS}
        for caller in (each for group in self.functions.values() for each in group):
            if caller == callee or caller.is_kernel:
                continue
            helpers = (each for word in caller.words for each in self.functions.get(word, ()))
            if callee.name not in caller.words and not (
                callee.is_kernel and any(callee.name in each.words for each in helpers)
            ):
                continue
            for call in self._calls_in(caller):
                is_by_function = call.is_api_launch or call.is_configured_launch
                if is_by_function and callee.name in syntax.words_in(call.kernel):
                    direct.append(call)
                if not callee.takes(len(call.passed)):
                    continue
                if bool(call.shape) == callee.is_kernel and call.callee[0] == callee.name:
                    direct.append(call)
                elif call.shape and callee.is_kernel and call.callee[0] not in known:
                    indirect.append(call)
        return direct or indirect

    def wrapped_launches(self, kernel: Function) -> Iterator[tuple[Call, Call]]:
        """Yield each call such as `launch(kernel<T>, grid, x)`, and the launch in that function."""
        for caller in itertools.chain(*self.functions.values()):
            for call in self._calls_in(caller) if kernel.name in caller.words else ():
                names = [syntax.split_name(part(n, "argument") or n)[0] for n in call.arguments]
                for wrapper in self.functions.get(call.callee[0], ()):
                    given = dict(zip(names, wrapper.parameters, strict=False)).get(kernel.name)
                    for launch in self._calls_in(wrapper) if given else ():
                        if given and given.name in syntax.words_in(launch.kernel):
                            yield call, launch

    def _calls_in(self, caller: Function) -> list[Call]:
        nodes = syntax.walk(caller.body)
        return [Call(self, caller, each) for each in nodes if each.type == "call_expression"]


def _last_name(spelled: str) -> str:
    return spelled.partition("<")[0].rpartition("::")[2].strip()


def _arguments(spelled: str) -> list[str]:
    return split_list(spelled.partition("<")[2].removesuffix(">"))


def with_words(text: str, replacement: Callable[[str], str]) -> str:
    """Replace each name in some C++, except those that follow a `::`."""
    return re.sub(r"(?<![\w:])\w+", lambda word: replacement(word[0]), text)


def _filled(text: str, given: Mapping[str, str]) -> str:
    return with_words(text, lambda word: given.get(word, word))


def _instantiated(member: Declared, given: Mapping[str, str]) -> Declared:
    """Put a struct's template arguments into a member's type and extents."""
    variable = replace(member.variable, base=base_type(_filled(member.variable.base, given)))
    extents = tuple(syntax.expression(_filled(text_of(each), given)) for each in member.extents)
    return Declared(variable, extents, member.value)


def _static_meanings(member: Node) -> list[tuple[str, str]]:
    """Return each alias or static constant that a class's member declares, with its C++."""
    if member.type == "field_declaration" and "static" in map(text_of, member.children):
        constants = (each for each in syntax.declared_by(member) if each.value)
        return [(each.name, f"({text_of(each.value)})") for each in constants]
    return list(syntax.aliases_in(member).items())


def plain_type(name: str) -> CppVariable:
    return CppVariable("", name, base_type(name), False, False, (), "")


def with_type(variable: CppVariable, meaning: CppVariable) -> CppVariable:
    """Return `variable`, whose type's name stands for the type of `meaning`."""
    is_const = meaning.is_const or (variable.is_const and not meaning.is_pointer)
    is_pointer = variable.is_pointer or meaning.is_pointer
    return replace(variable, base=meaning.base, is_pointer=is_pointer, is_const=is_const)
