"""`waive`: the findings of the CPU device that a recipe accepts, each on one line of its source."""

from __future__ import annotations

import re
from collections.abc import Collection

from kbuild.recipe import keys
from kbuild.recipe.document import Node
from kbuild.recipe.model import Waiver

# The kinds of finding, as messages and `waive` spell them. A wrong result can never be waived.
FINDINGS = ("race", "undefined-value", "barrier", "warp-mask", "proxy", "non-coherent-load")


def read_waivers(nodes: list[Node], top_keys: Collection[str]) -> tuple[Waiver, ...]:
    return tuple(_waiver(node, top_keys) for node in nodes)


def _waiver(node: Node, top_keys: Collection[str]) -> Waiver:
    table = node.table(keys.WAIVER, top_keys)
    finding = table.need("finding", '"race"').choice(FINDINGS)
    at = table.need("at", '"kernel.cu:12"')
    place = re.fullmatch(r"(.+):([1-9][0-9]{0,8})", at.text())
    if not place:
        raise at.error("`at` is a source file and one of its lines", 'write it like "kernel.cu:12"')
    reason = table.need("reason", '"why this is harmless"')
    if not reason.text().strip():
        raise reason.error("a waiver needs a reason", "say why this finding is harmless")
    return Waiver(finding, place[1], int(place[2]), reason.text().strip(), at.where)
