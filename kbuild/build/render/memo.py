"""Remember what a template expands to: Jinja is a third of the time of a cached `compile`."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

import kbuild
from kbuild.plan.config import Config
from kbuild.recipe.model import Recipe


class DerivedStore(Protocol):
    def read_derived(self, kind: str, key: str) -> bytes | None: ...

    def write_derived(self, kind: str, key: str, data: bytes) -> None: ...


@dataclass(frozen=True)
class Expanded:
    text: str
    headers: list[str]  # that its registers need
    consulted: dict[str, str]  # the digest of each template, or "" where none was found


def digest(path: Path | str) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read()).hexdigest()
    except OSError:
        return ""


@cache
def _code_stamp() -> str:
    """Changes whenever a file of kbuild or of Jinja does: no tool can set a change time back."""
    jinja = importlib.util.find_spec("jinja2")
    tops = [*kbuild.__path__, *((jinja and jinja.submodule_search_locations) or ())]
    stamps = [
        (name, status.st_size, status.st_ctime_ns)
        for top in tops
        for folder, _, names in os.walk(top)
        for name in sorted(names)
        if name.endswith(".py") and (status := os.stat(os.path.join(folder, name)))
    ]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()


def key_for(recipe: Recipe, *more: object) -> str:
    """Of what this kbuild works out from the recipe's text and `more`."""
    return hashlib.sha256(ascii((_code_stamp(), recipe.where.text, more)).encode()).hexdigest()


def recall(
    notebook: DerivedStore, config: Config, places: tuple[Path, ...], expand: Callable[[], Expanded]
) -> Expanded:
    """What `expand` gives for the template and folders in `places`."""
    key = key_for(config.recipe, config.variants, config.params, config.arch, places)
    if saved := notebook.read_derived("rendered", key):
        known = Expanded(**json.loads(saved))
        if all(digest(path) == wanted for path, wanted in known.consulted.items()):
            return known
    made = expand()
    notebook.write_derived("rendered", key, json.dumps(asdict(made)).encode())
    return made
