"""Which entry of the lock a shape gets."""

from dataclasses import replace

import pytest

from kbuild.hardware.target import CARDS
from kbuild.runtime.choice import TunedChoice, choose, for_card, nearest_first

H100 = CARDS["H100"].card()


def entry(name, card=H100, **sizes):
    return TunedChoice(card, sizes, name, f"{name} without its schedule")


def test_a_card_gets_its_own_entries_or_else_those_of_the_most_similar_card():
    entries = [entry(name, CARDS[name].card()) for name in ("A100", "H100-PCIe", "H200")]

    def names(card):
        return [choice.with_schedule for choice in for_card(entries, card.card())]

    assert names(CARDS["H100-PCIe"]) == ["H100-PCIe"]
    assert names(CARDS["H100"]) == ["H200"]
    assert names(replace(CARDS["H100"], sms=120)) == ["H100-PCIe"]
    assert names(CARDS["B200"]) == []


@pytest.mark.parametrize(
    ("sizes", "first"),
    [
        ({"rows": 16, "cols": 2**20}, "wide"),
        ({"rows": 32, "cols": 2**19}, "wide"),
        ({"rows": 33, "cols": 2**20}, "wide without its schedule"),
        ({"rows": 4000, "cols": 1000}, "square"),
        ({"rows": 0, "cols": 0}, "square without its schedule"),
    ],
)
def test_the_nearest_shape_comes_first_and_keeps_its_schedule_within_a_factor_of_two(sizes, first):
    entries = [entry("wide", rows=16, cols=2**20), entry("square", rows=2048, cols=1024)]
    assert nearest_first(entries, sizes)[0] == first


def test_a_refused_entry_is_passed_over_and_only_the_default_s_refusal_is_raised():
    entries = [entry("far", n=4), entry("near", n=7)]

    def chosen(*refused):
        def attempt(candidate):
            if candidate in refused:
                raise ValueError(candidate)
            return candidate

        return choose(entries, "default", {"n": 8}, attempt, ValueError)

    assert (chosen(), chosen("near"), chosen("near", "far")) == ("near", "far", "default")
    with pytest.raises(ValueError, match="default"):
        chosen("near", "far", "default")
