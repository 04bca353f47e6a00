"""Why a key missed: what differs from the recipe's nearest entry."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from kbuild.base.errors import NewerFormat
from kbuild.build.cache.manifest import DamagedEntry, Manifest
from kbuild.build.cache.store import Cache


def explain_miss(
    cache: Cache, recipe: str, version: str, inputs: Mapping[str, Any], shown: Mapping[str, str]
) -> list[str]:
    """`shown` gives the user's name for each header."""
    candidates = []
    for entry in sorted(cache.entries(recipe), key=lambda entry: -entry.last_used()):
        with contextlib.suppress(DamagedEntry, NewerFormat):
            if "trace" not in (manifest := entry.manifest())["inputs"]:
                candidates.append(_differences(manifest, version, inputs, shown))
    return min(candidates, key=len, default=[f"the cache has no entry for `{recipe}`"])


def _differences(
    old: Manifest, version: str, new: Mapping[str, Any], shown: Mapping[str, str]
) -> list[str]:
    before = old["inputs"]
    pairs = {
        "the recipe's version": (old["version"], version),
        "the architecture": (before["arch"], new["arch"]),
    }
    pairs["the compiler"] = before["compiler"], new["compiler"]
    pairs["the flags"] = " ".join(before["flags"]), " ".join(new["flags"])
    pairs["the kernels"] = ", ".join(before["kernels"]), ", ".join(new["kernels"])
    pairs["the launch bounds"] = before.get("bounds", "none"), new.get("bounds", "none")
    for tool in new["versions"].keys() & before["versions"].keys():
        pairs[f"the version of {tool}"] = before["versions"][tool], new["versions"][tool]
    found = [f"{what} changed from `{a}` to `{b}`" for what, (a, b) in pairs.items() if a != b]
    if before["source"] != new["source"]:
        found.append("the source changed, or a variant or param that it uses")
    for name in sorted(before["headers"].keys() | new["headers"].keys()):
        was, now = before["headers"].get(name), new["headers"].get(name)
        if was != now:
            change = (
                "changed" if was and now else "is newly reached" if now else "is no longer reached"
            )
            found.append(f"{shown.get(name, name)} {change}")
    return found or ["the include folders changed"]
