"""The commands, output and Python that the pages on formulas and reductions show."""

import pytest
from project.test_short_path import blocks, follow

FORMULAS = ("quantize", "momentum", "pool", "loss")


def write_recipes(box, page, names):
    recipes = [text for kind, text in blocks(page) if kind == "toml"]
    for name, text in zip(names, recipes, strict=True):
        box.write(f"{name}.toml", text)


@pytest.mark.slow
def test_the_page_on_formulas(box):
    write_recipes(box, "compute.md", FORMULAS)
    follow(box, blocks("compute.md"))


def test_the_page_on_schedules(box):
    write_recipes(box, "compute.md", FORMULAS)
    follow(box, blocks("compute-schedules.md"))


@pytest.mark.slow
def test_the_page_on_reductions(box):
    write_recipes(box, "reductions.md", ("matvec", "total"))
    follow(box, blocks("reductions.md"))
