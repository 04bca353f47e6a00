"""Read names, declarations and functions from tree-sitter's syntax tree."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import tree_sitter
import tree_sitter_cuda
from tree_sitter import Node

from kbuild.build.toolchain.cpp import CppVariable, KernelDeclaration, base_type

_NAMES = ("identifier", "field_identifier", "type_identifier", "namespace_identifier")
LOOPS = ("for_statement", "while_statement", "for_range_loop")
_ASSIGNMENTS = ("assignment_expression", "update_expression")
_PACK = "variadic_parameter_declaration"


def parse(text: str) -> Node:
    parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_cuda.language()))
    return parser.parse(text.encode(errors="replace")).root_node


def expression(text: str) -> Node | None:
    return part(part(parse(f"int x = {text};").named_child(0), "declarator"), "value")


def template_argument(text: str) -> Node | None:
    return next(iter(split_name(part(expression(f"f<{text}>()"), "function"))[1]), None)


def text_of(node: Node | None) -> str:
    return " ".join((node.text or b"").decode(errors="replace").split()) if node else ""


def part(node: Node | None, field: str) -> Node | None:
    return node.child_by_field_name(field) if node else None


def items(node: Node | None) -> list[Node]:
    return [each for each in node.named_children if each.type != "comment"] if node else []


def walk(node: Node | None) -> Iterator[Node]:
    pending = [node] if node else []
    while pending:
        each = pending.pop()
        yield each
        pending += reversed(each.named_children)


def assigned_names(scope: Node | None) -> set[str]:
    """Return the text of everything that `scope` assigns to, increments or decrements."""
    changes = (node for node in walk(scope) if node.type in _ASSIGNMENTS)
    return {text_of(part(node, "left") or part(node, "argument")) for node in changes}


def words_in(node: Node | None) -> set[str]:
    return {text_of(each) for each in walk(node) if each.type in _NAMES}


def contains(outer: Node | None, inner: Node | None) -> bool:
    if outer is None or inner is None:
        return False
    return outer.start_byte <= inner.start_byte and inner.end_byte <= outer.end_byte


def split_name(node: Node | None) -> tuple[str, list[Node]]:
    """Return the last name in such as `ns::f<A, B>` or `x.f<A>`, and its template arguments."""
    arguments: list[Node] = []
    while node and node.type not in _NAMES:
        arguments = items(part(node, "arguments")) or arguments
        inner = part(node, "name") or part(node, "field")
        if inner is None and node.type in ("dependent_name", "parenthesized_expression"):
            inner = next(iter(items(node)), None)
        if inner is None:
            break
        node = inner
    return text_of(node), arguments


@dataclass(frozen=True)
class Declared:
    """A parameter, a member, a variable or a typedef."""

    variable: CppVariable
    extents: tuple[Node | None, ...] = ()
    value: Node | None = None  # its initializer, or its default

    @property
    def name(self) -> str:
        return self.variable.name


def declared_by(node: Node) -> list[Declared]:
    """Return what a declaration declares. A parameter or a type may have no name."""
    declarators: list[Node | None] = list(node.children_by_field_name("declarator"))
    return [_declared(node, declarator) for declarator in declarators or [None]]


def _declared(node: Node, declarator: Node | None) -> Declared:
    type_node = part(node, "type")
    spelled = text_of(part(type_node, "name") if part(type_node, "body") else type_node)
    is_const = any(text_of(each) == "const" for each in node.children)
    value, extents, stars = part(node, "default_value"), [], 0
    while declarator and declarator.type not in _NAMES:
        if declarator.type == "init_declarator":
            value = part(declarator, "value")
        elif declarator.type == "function_declarator":  # `dim3 grid(a, b)` looks like a function.
            value = part(declarator, "parameters")
        elif declarator.type.endswith("array_declarator"):
            extents.append(part(declarator, "size"))
        elif declarator.type.endswith("pointer_declarator"):
            stars += 1
        elif declarator.type not in ("reference_declarator", "parenthesized_declarator"):
            break
        is_wrapper = declarator.type in ("reference_declarator", "parenthesized_declarator")
        declarator = declarator.named_child(0) if is_wrapper else part(declarator, "declarator")
    extents.reverse()
    variable = CppVariable(
        name=split_name(declarator)[0] if declarator and "abstract" not in declarator.type else "",
        type=("const " if is_const else "") + spelled + "*" * stars,
        base=base_type(spelled) + "*" * max(0, stars - 1),
        is_pointer=stars > 0,
        is_const=is_const,
        extents=tuple(map(text_of, extents)),
        default=text_of(value),
    )
    return Declared(variable, tuple(extents), value)


def aliases_in(node: Node) -> dict[str, str]:
    """Return what each name of a `using` or a `typedef` stands for."""
    if node.type == "alias_declaration":
        return {text_of(part(node, "name")): text_of(part(node, "type"))}
    declared = declared_by(node) if node.type == "type_definition" else ()
    return {each.name: each.variable.type for each in declared}


@dataclass(frozen=True)
class TemplateParameter:
    name: str
    type: str  # "typename" for a type
    default: Node | None
    is_pack: bool = False


def template_nodes(declaration: Node) -> list[Node]:
    above = declaration.parent
    return (
        items(part(above, "parameters")) if above and above.type == "template_declaration" else []
    )


def template_parameter(node: Node) -> TemplateParameter:
    if "type_parameter" in node.type or "template_template" in node.type:
        name = next((each for each in items(node) if each.type == "type_identifier"), None)
        is_pack = node.type.startswith("variadic")
        return TemplateParameter(text_of(name), "typename", part(node, "default_type"), is_pack)
    declared = declared_by(node)[0]
    return TemplateParameter(declared.name, declared.variable.base, declared.value)


def is_in_class(node: Node) -> bool:
    above = node.parent
    while above and above.type != "field_declaration_list":
        above = above.parent
    return above is not None


def namespaces_of(node: Node) -> list[str]:
    names: list[str] = []
    above = node.parent
    while above:
        if above.type == "namespace_definition" and part(above, "name"):
            names.insert(0, text_of(part(above, "name")))
        above = above.parent
    return names


@dataclass(frozen=True)
class Function:
    node: Node
    declarator: Node
    pack: tuple[CppVariable, ...] = ()  # the types that one call gives to its parameter pack

    @classmethod
    def of(cls, node: Node) -> Function | None:
        found = (n for n in walk(part(node, "declarator")) if n.type == "function_declarator")
        declarator = next(found, None)
        return cls(node, declarator) if declarator and part(node, "body") else None

    @cached_property
    def name(self) -> str:
        return split_name(part(self.declarator, "declarator"))[0]

    @property
    def specialised_for(self) -> list[Node]:
        return split_name(part(self.declarator, "declarator"))[1]

    @property
    def body(self) -> Node | None:
        return part(self.node, "body")

    @cached_property
    def words(self) -> set[str]:
        return words_in(self.node)

    @property
    def _head(self) -> bytes:
        return (self.node.text or b"")[: self.declarator.start_byte - self.node.start_byte]

    @property
    def is_kernel(self) -> bool:
        return b"__global__" in self._head

    @property
    def is_for_device(self) -> bool:
        return self.is_kernel or b"__device__" in self._head

    @cached_property
    def _parameter_nodes(self) -> list[Node]:
        nodes = items(part(self.declarator, "parameters"))
        return [n for n in nodes if text_of(n) != "void" and n.type != _PACK]

    @cached_property
    def pack_name(self) -> str | None:
        """The `args` of `Args... args`, if it has such a parameter."""
        packs = (n for n in items(part(self.declarator, "parameters")) if n.type == _PACK)
        return next((text_of(each).rpartition("...")[2].strip() for each in packs), None)

    @cached_property
    def _pack_parameters(self) -> list[CppVariable]:
        stem = self.pack_name or "args"
        return [replace(each, name=f"{stem}{number}") for number, each in enumerate(self.pack)]

    @cached_property
    def parameters(self) -> list[Declared]:
        written = (declared_by(node)[0] for node in self._parameter_nodes)
        return [*written, *map(Declared, self._pack_parameters)]

    def takes(self, count: int) -> bool:
        is_few_enough = count <= len(self.parameters) or self.pack_name is not None
        return is_few_enough and sum(not each.value for each in self.parameters) <= count

    @cached_property
    def _template_nodes(self) -> list[Node]:
        return template_nodes(self.node)

    @cached_property
    def template_parameters(self) -> list[TemplateParameter]:
        """A pack of types is left out, since `pack` has those."""
        return [each for each in map(template_parameter, self._template_nodes) if not each.is_pack]

    @cached_property
    def declaration(self) -> KernelDeclaration:
        written = text_of(part(self.declarator, "declarator")).partition("<")[0].strip()
        return KernelDeclaration(
            name="::".join((*namespaces_of(self.node), written)),
            is_template=bool(self._template_nodes),
            parameters=(
                *map(text_of, self._parameter_nodes),
                *(f"{each.type} {each.name}" for each in self._pack_parameters),
            ),
            template_parameters=tuple(map(text_of, self._template_nodes)),
        )
