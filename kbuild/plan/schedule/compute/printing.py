"""Write a graph as formulas, which `kbuild plan` shows for a derived backward."""

from __future__ import annotations

import itertools
from collections import Counter

from kbuild.plan.schedule.compute import graph
from kbuild.plan.schedule.compute.formulas import Formulas
from kbuild.plan.schedule.compute.graph import Node
from kbuild.plan.schedule.compute.operations import (
    CALL,
    CONDITIONAL,
    OPERATIONS,
    Text,
    number_text,
    spell,
)

_LONGEST_TEXT = 70  # A longer part of a formula gets a key of its own.


def formula_texts(formulas: Formulas) -> dict[str, str]:
    """Return keys and formulas that compute the same, in order."""
    nodes = graph.walk(formulas.stores.values())
    uses = Counter(operand for node in nodes for operand in node.operands)
    taken = {*formulas.stores, *(n.detail for n in nodes if n.op in ("load", "scalar", "index"))}
    numbered = (f"t{number}" for number in itertools.count(1))
    spare_keys = (key for key in numbered if key not in {*taken, *formulas.names.values()})
    keys: dict[str, str] = {}
    texts: dict[Node, Text] = {}
    for node in nodes:
        texts[node] = text = _text(node, [texts[operand] for operand in node.operands])
        is_leaf = not node.operands or node.op in ("load", "to_float", "to_int")
        deserves_key = node in formulas.names or uses[node] > 1 or len(text.text) > _LONGEST_TEXT
        if uses[node] and deserves_key and not is_leaf:
            key = formulas.names.get(node)
            if key is None or key in keys or key in taken:
                key = next(spare_keys)
            keys[key] = text.text
            texts[node] = Text(key)
    return keys | {name: texts[node].text for name, node in formulas.stores.items()}


def _text(node: Node, operands: list[Text]) -> Text:
    match node.op:
        case "constant":
            return number_text(repr(node.detail).lower())
        case "scalar":
            return Text(node.detail, CONDITIONAL if " " in node.detail else CALL)
        case "load":
            return Text(node.detail)
        case "index":
            return Text(f"index({node.detail})")
        case "at":
            return Text(f"at({operands[0].text}, {node.detail}={operands[1].text})")
        case "round_to":
            return Text(f"{node.detail}({operands[0].text})")
        case "reduce":
            over = node.over[0] if len(node.over) == 1 else f"({', '.join(node.over)})"
            return Text(f"{node.how}({operands[0].text}, over={over})")
    operation = OPERATIONS[node.op]
    return spell(operation.formula, operation.precedence, operands)
