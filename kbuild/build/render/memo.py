"""Remember what a template expands to: Jinja is a third of the time of a cached `compile`."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple, Protocol

import kbuild
from kbuild.plan.config import Config
from kbuild.recipe.model import Recipe


class DerivedStore(Protocol):
    def read_derived(self, kind: str, key: str) -> bytes | None: ...

    def write_derived(self, kind: str, key: str, data: bytes) -> None: ...


class Expanded(NamedTuple):
    text: str
    headers: list[str]  # the headers that its registers need
    consulted: dict[str, str]  # the digest of each file that Jinja looked for, or "" if absent


def digest(path: Path | str) -> str:
    """Return the SHA-256 of a file, or "" if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read()).hexdigest()
    except OSError:
        return ""


@cache
def _code_stamp() -> str:
    """Return a digest that changes whenever a Python file of kbuild or of Jinja does.

    It takes each file's change time, which unlike its modification time no tool can set back.
    """
    packages = list(kbuild.__path__)
    if jinja := importlib.util.find_spec("jinja2"):
        packages += jinja.submodule_search_locations or ()
    stamps = []
    for package in packages:
        for folder, subfolders, names in os.walk(package):
            if "__pycache__" in subfolders:
                subfolders.remove("__pycache__")
            for name in sorted(names):
                if name.endswith(".py"):
                    status = os.stat(os.path.join(folder, name))
                    stamps.append((name, status.st_size, status.st_ctime_ns))
    return hashlib.sha256(repr(stamps).encode()).hexdigest()


@lru_cache(maxsize=256)
def _texts_digest(texts: tuple[str, ...]) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()


def key_for(recipe: Recipe, *more: object) -> str:
    """Return a key for something that this very kbuild derives from the recipe and `more`."""
    texts = _texts_digest(tuple(file.text for file in (recipe.where, *recipe.bases)))
    return hashlib.sha256(ascii((_code_stamp(), texts, more)).encode()).hexdigest()


def recall(
    store: DerivedStore, config: Config, places: tuple[Path, ...], expand: Callable[[], Expanded]
) -> Expanded:
    """Return what `expand` gives, from `store` if no template has changed.

    `places` has the template's path, and the folders that are searched for those that it imports.
    """
    key = key_for(config.recipe, config.variants, config.params, config.arch, places)
    if saved := store.read_derived("rendered", key):
        known = Expanded(**json.loads(saved))
        if all(digest(path) == wanted for path, wanted in known.consulted.items()):
            return known
    made = expand()
    store.write_derived("rendered", key, json.dumps(made._asdict()).encode())
    return made
