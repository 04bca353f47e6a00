"""Why a key missed: what differs from the recipe's nearest entry."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from kbuild.base.errors import NewerFormat
from kbuild.build.cache.manifest import DamagedEntry, Manifest
from kbuild.build.cache.store import Cache


def explain_miss(
    cache: Cache, recipe: str, version: str, inputs: Mapping[str, Any], paths: Mapping[str, str]
) -> list[str]:
    """List the differences from the most similar entry. `paths` has each header's real path."""
    candidates = []
    for entry in sorted(cache.entries(recipe), key=lambda entry: -entry.last_used()):
        with contextlib.suppress(DamagedEntry, NewerFormat):
            manifest = entry.manifest()
            if "trace" not in manifest["inputs"]:
                candidates.append(_differences(manifest, version, inputs, paths))
    return min(candidates, key=len, default=[f"the cache has no entry for `{recipe}`"])


def _differences(
    manifest: Manifest, version: str, new: Mapping[str, Any], paths: Mapping[str, str]
) -> list[str]:
    old = manifest["inputs"]
    pairs = {
        "the recipe's version": (manifest["version"], version),
        "the architecture": (old["arch"], new["arch"]),
        "the compiler": (old["compiler"], new["compiler"]),
        "the flags": (" ".join(old["flags"]), " ".join(new["flags"])),
        "the kernels": (", ".join(old["kernels"]), ", ".join(new["kernels"])),
        "the launch bounds": (old.get("bounds", "none"), new.get("bounds", "none")),
    }
    for tool in new["versions"].keys() & old["versions"].keys():
        pairs[f"the version of {tool}"] = old["versions"][tool], new["versions"][tool]
    found = [f"{what} changed from `{a}` to `{b}`" for what, (a, b) in pairs.items() if a != b]
    if old["source"] != new["source"]:
        found.append("the source changed, or a variant or param that it uses")
    for name in sorted(old["headers"].keys() | new["headers"].keys()):
        path = paths.get(name, name)
        if name not in old["headers"]:
            found.append(f"{path} is newly reached")
        elif name not in new["headers"]:
            found.append(f"{path} is no longer reached")
        elif old["headers"][name] != new["headers"][name]:
            found.append(f"{path} changed")
    return found or ["the include folders changed"]
