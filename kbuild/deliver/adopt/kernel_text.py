"""What a kernel's own text suggests about its parameters and its launch."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping

from tree_sitter import Node

from kbuild.build.toolchain.cpp import base_type
from kbuild.deliver.adopt import syntax
from kbuild.deliver.adopt.syntax import Function, items, part, text_of

_MOST_DEPTH = 4  # of variables that are defined by other variables
_MOST_TERMS = 64


def declarations(kernel: Function) -> list[Node]:
    return [node for node in syntax.walk(kernel.body) if node.type == "declaration"]


def inline_sizes(kernel: Function) -> list[Node]:
    """Return the factors that are written out in brackets, as in `row * (k / 2)`."""
    products = (each for each in syntax.walk(kernel.body) if text_of(part(each, "operator")) == "*")
    factors = (each for product in products for each in items(product))
    return [each for each in factors if each.type == "parenthesized_expression"]


def only_multiplied(kernel: Function) -> set[str]:
    """Return the names that have no other use than as factors, as a stride has none."""
    factors, others = set[str](), set[str]()
    for node in syntax.walk(kernel.body):
        if node.type == "identifier":
            is_factor = text_of(part(node.parent, "operator")) == "*"
            (factors if is_factor else others).add(text_of(node))
    return factors - others


def is_only_dereferenced(kernel: Function, pointer: str) -> bool:
    """Return whether the kernel only reads the one struct that a pointer points to."""
    uses = [n for n in syntax.walk(kernel.body) if n.type == "identifier" and text_of(n) == pointer]
    is_direct = all(text_of(part(each.parent, "operator")) in ("->", "*") for each in uses)
    own = re.compile(rf"\*? ?{re.escape(pointer)}(->[\w.]+)?")
    is_changed = any(map(own.fullmatch, syntax.assigned_names(kernel.body)))
    return (
        bool(uses) and is_direct and not is_changed and f"&{pointer}->" not in text_of(kernel.body)
    )


def aliases(kernel: Function) -> dict[str, str]:
    found = (syntax.aliases_in(node) for node in items(kernel.body))
    return {name: meaning for each in found for name, meaning in each.items()}


def cast_type(kernel: Function, pointer: str) -> str | None:
    """Return the type to which the kernel casts a `void*` or an address, if it has only one."""
    types = set()
    for node in syntax.walk(kernel.body):
        name, template_arguments = syntax.split_name(part(node, "function"))
        if node.type == "cast_expression" and text_of(part(node, "value")) == pointer:
            types.add(text_of(part(part(node, "type"), "type")))
        elif name.endswith("_cast") and text_of(part(node, "arguments")) == f"({pointer})":
            types.update(text_of(part(each, "type")) for each in template_arguments)
    return base_type(types.pop()) if len(types) == 1 else None


def index_bound(body: Node | None, axis: str) -> tuple[Node | None, bool]:
    """Return the `n` of `if (i < n)`, for the index that the kernel makes from `blockIdx`.

    Also return whether each thread has its own index, and not each block.
    """
    nodes = list(syntax.walk(body))
    positions = _positions(nodes, axis)
    block_index, *variables = (name for name, sources in positions.items() if "blockIdx" in sources)
    for name in (*variables, block_index):
        if bound := next(filter(None, (_bound_in(each, name) for each in nodes)), None):
            return bound, "threadIdx" in positions[name]
    return None, not variables or any("threadIdx" in positions[name] for name in variables)


def _positions(nodes: list[Node], axis: str) -> dict[str, set[str]]:
    """Return which of `blockIdx` and `threadIdx` each variable grows with, along one axis."""
    positions = {f"{each}.{axis}": {each} for each in ("blockIdx", "threadIdx")}
    for node in nodes:
        if node.type == "init_declarator":
            name, value = text_of(part(node, "declarator")), text_of(part(node, "value"))
        elif node.type == "assignment_expression" and text_of(part(node, "operator")) == "=":
            name, value = text_of(part(node, "left")), text_of(part(node, "right"))
        else:
            continue
        is_of_other_axis = "blockIdx" in value and f"blockIdx.{axis}" not in value
        is_divided_or_loaded = re.search(r"[/%&\[]|>>", value)
        if not is_of_other_axis and not is_divided_or_loaded:
            sources = (positions.get(each, ()) for each in re.findall(r"[\w.]+", value))
            positions.setdefault(name, set().union(*sources))
    return positions


def _bound_in(test: Node, index: str) -> Node | None:
    operator, left, right = (part(test, each) for each in ("operator", "left", "right"))
    if text_of(operator) in ("<", ">=") and text_of(left) == index:
        return right if text_of(right) != "0" else None
    if text_of(operator) in (">", "<=") and text_of(right) == index:
        return left if text_of(left) != "0" else None
    return None


def index_divisors(kernel: Function) -> list[Node]:
    """Return the `w` and `h` of `x = i % w; y = i / w % h`, where `i` comes from `blockIdx`.

    Where there are several remainders, a divisor that gives none is left out, as a stride would be.
    """
    indices = {"blockIdx"}
    divisors: list[Node] = []
    moduli: set[str] = set()
    for node in syntax.walk(kernel.body):
        if node.type == "init_declarator" and indices & syntax.words_in(part(node, "value")):
            if not any(each.type == "subscript_expression" for each in syntax.walk(node)):
                indices.add(text_of(part(node, "declarator")))
        elif text_of(part(node, "operator")) in ("/", "%", "/=", "%="):
            divisor = part(node, "right")
            dividend = part(node, "left")
            is_loaded = any(each.type == "subscript_expression" for each in syntax.walk(dividend))
            if divisor and not is_loaded and indices & syntax.words_in(dividend):
                divisors.append(divisor)
                if "%" in text_of(part(node, "operator")):
                    moduli.update(syntax.words_in(divisor))
    if len(moduli) > 2:
        divisors = [each for each in divisors if syntax.words_in(each) <= moduli]
    return sorted(divisors, key=lambda each: each.start_byte)


def asserted(kernel: Function) -> list[Node]:
    """Return the conditions that every thread asserts."""
    statements = (each for each in items(kernel.body) if each.type == "expression_statement")
    calls = (call for statement in statements for call in items(statement))
    assertions = (call for call in calls if text_of(part(call, "function")) == "assert")
    return [each for call in assertions for each in items(part(call, "arguments"))]


def used_as_indices(kernel: Function) -> set[str]:
    """Return the names that stand in a subscript, outside any cast or call."""
    found = set()
    pending = [part(each, "indices") for each in syntax.walk(kernel.body)]
    while pending:
        node = pending.pop()
        if node and node.type == "identifier":
            found.add(text_of(node))
        elif node and node.type not in ("cast_expression", "call_expression"):
            pending += items(node)
    return found


def subscripts(function: Function, pointer: str) -> frozenset[str]:
    """Return each `i` of `pointer[i]`, or nothing if the pointer has other uses."""
    uses = [
        n for n in syntax.walk(function.body) if n.type == "identifier" and text_of(n) == pointer
    ]
    found = [part(each.parent, "indices") for each in uses]
    if any(_is_address_taken(each.parent) for each in uses) or not all(found):
        return frozenset()
    return frozenset(text_of(each)[1:-1].strip() for each in found)


def _is_address_taken(node: Node | None) -> bool:
    """An atomic function touches only the element whose address it is given."""
    above = node.parent if node else None
    if above is None or above.type != "pointer_expression" or not above.parent:
        return False
    return "atomic" not in text_of(part(above.parent.parent, "function")).lower()


def segments_in(
    function: Function, pointer: str, helpers: Mapping[str, list[Function]], depth: int = 2
) -> str:
    """Return "offsets" for such as `pointer[i + 1]`, and "lengths" for `start += pointer[i]`."""
    word, text = re.escape(pointer), text_of(function.body)
    if re.search(rf"\b{word} ?(\[|\+ )[\w.]+ ?\+ ?1 ?[\])]", text):
        return "offsets"
    if re.search(rf"\bfor ?\([^{{}}]*?\)(?: ?\{{[^{{}}]*?)? ?\w+ ?\+= ?{word}\[\w+\]", text):
        return "lengths"
    for call in syntax.walk(function.body) if depth else ():
        given = [text_of(each) for each in items(part(call, "arguments"))]
        called = helpers.get(syntax.split_name(part(call, "function"))[0], ())
        for helper in called if pointer in given else ():
            inner = dict(zip(given, helper.parameters, strict=False)).get(pointer)
            if inner and (found := segments_in(helper, inner.name, helpers, depth - 1)):
                return found
    return ""


def multipliers(kernel: Function, pointer: str) -> Counter[str]:
    """Count the terms of a pointer's offsets in which each name is a factor.

    In `x[(b * h + row) * w + column]`, `w` is in two terms and `h` in one, so `w` is further in.
    """
    definitions: dict[str, Node | None] = {}
    aliases = {pointer}
    offsets: list[Node | None] = []
    for node in syntax.walk(kernel.body):
        if node.type == "declaration":
            for declared in syntax.declared_by(node):
                is_pointer = declared.variable.is_pointer or declared.variable.base == "auto"
                if is_pointer and aliases & syntax.words_in(declared.value):
                    aliases.add(declared.name)
                elif declared.value:
                    definitions[declared.name] = declared.value
        elif node.type == "subscript_expression" and text_of(part(node, "argument")) in aliases:
            offsets += items(part(node, "indices"))
        elif text_of(part(node, "operator")) in ("+", "+="):
            is_of_pointer = aliases & set(map(text_of, _summands(part(node, "left"))))
            if is_of_pointer:
                offsets.append(part(node, "right"))
    terms = {term for offset in offsets for term in _terms(offset, definitions, _MOST_DEPTH)}
    return Counter(name for term in terms if len(term) > 1 for name in term)


def _summands(node: Node | None) -> list[Node | None]:
    if text_of(part(node, "operator")) == "+":
        return [*_summands(part(node, "left")), part(node, "right")]
    return [node]


def _terms(
    node: Node | None, definitions: Mapping[str, Node | None], depth: int
) -> list[frozenset[str]]:
    """Multiply an expression out, and return the factors of each term."""
    text, operator = text_of(node), text_of(part(node, "operator"))
    if node is None or depth == 0:
        return [frozenset([text])]
    if text in definitions:
        return _terms(definitions[text], definitions, depth - 1)
    is_cast = node.type == "cast_expression" or text.startswith("static_cast")
    if items(node) and node.type != "binary_expression" and (is_cast or text.startswith("(")):
        return _terms(items(node)[-1], definitions, depth)
    if node.type != "binary_expression" or operator not in ("+", "-", "*"):
        return [frozenset([text])]
    left, right = (_terms(part(node, side), definitions, depth) for side in ("left", "right"))
    terms = [a | b for a in left for b in right] if operator == "*" else left + right
    return terms[:_MOST_TERMS]
