"""How near a card and a shape are to those that were tuned."""

from __future__ import annotations

from collections.abc import Mapping

# A split suits only shapes like its own. Beyond this factor in any size, the rules choose one.
SPLIT_REACH = 2


def card_gap(tuned: tuple[str, int, int], own: tuple[str, int, int]) -> tuple[bool, int, int, str]:
    """Of two cards, each a name, SMs and L2 bytes. The least is the most similar."""
    return tuned[0] != own[0], abs(tuned[1] - own[1]), abs(tuned[2] - own[2]), tuned[0]


def ratios(tuned: Mapping[str, int], own: Mapping[str, int]) -> list[float]:
    """By what factor each size differs from the tuned one."""
    pairs = [(max(float(own[n]), 1.0), max(float(s), 1.0)) for n, s in tuned.items() if n in own]
    return [max(pair) / min(pair) for pair in pairs]
