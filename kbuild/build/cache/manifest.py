"""An entry's key and its manifest."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from kbuild.base.errors import refuse_newer
from kbuild.plan.artifact import RESOURCES, Artifact, CompiledKernel, MemberLayout, Parameter
from kbuild.plan.config import Config

FORMAT = 1
MANIFEST, SOURCE, PTX, CUBIN = "manifest.json", "source.cu", "kernel.ptx", "kernel.cubin"
FILES = (MANIFEST, SOURCE, PTX, CUBIN)

Manifest = dict[str, Any]
_KINDS = {
    **dict.fromkeys(("inputs", "variants", "params", "files"), dict),
    "kernels": list,
    "commands": list,
    "warnings": str,
}


class DamagedEntry(Exception):
    """An entry is not what its manifest says."""


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def make_key(recipe: str, version: str, inputs: Mapping[str, Any]) -> str:
    return _digest({"format": FORMAT, "recipe": recipe, "version": version, "inputs": inputs})


def encode(config: Config, inputs: Mapping[str, Any], artifact: Artifact) -> dict[str, bytes]:
    """The files of an entry. They hold no time and no path, so equal inputs give equal bytes."""
    recipe, version = config.recipe.name, config.recipe.version
    files = {SOURCE: artifact.source, PTX: artifact.ptx.encode(), CUBIN: artifact.cubin}
    manifest = {
        "format": FORMAT,
        "key": make_key(recipe, version, inputs),
        "recipe": recipe,
        "version": version,
        "variants": config.variants,
        "params": config.params,
        "inputs": inputs,
        "commands": artifact.commands,
        "kernels": [asdict(kernel) for kernel in artifact.kernels],
        **({"facts": list(map(asdict, artifact.layouts))} if artifact.layouts else {}),
        "warnings": artifact.log,
        "files": {name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
    }
    text = json.dumps({**manifest, "checksum": _digest(manifest)}, indent=1, sort_keys=True)
    return {**files, MANIFEST: f"{text}\n".encode()}


def decode_manifest(data: bytes, key: str) -> Manifest:
    try:
        manifest: Manifest = json.loads(data)
        refuse_newer(f"the cache entry {key[:12]}", manifest["format"], FORMAT)
        intact = manifest.pop("checksum") == _digest(manifest)
        found = make_key(manifest["recipe"], manifest["version"], manifest["inputs"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise DamagedEntry(f"{MANIFEST} cannot be read") from None
    if not intact:
        raise DamagedEntry(f"{MANIFEST} does not match its checksum")
    if found != key:
        raise DamagedEntry(f"{MANIFEST} belongs to another key")
    if not all(type(manifest.get(name)) is kind for name, kind in _KINDS.items()):
        raise DamagedEntry(f"{MANIFEST} is not a manifest")
    return manifest


def decode(manifest: Manifest, files: Mapping[str, bytes]) -> Artifact:
    for name in (SOURCE, PTX, CUBIN):
        if hashlib.sha256(files[name]).hexdigest() != manifest["files"].get(name):
            raise DamagedEntry(f"{name} does not match its checksum")
    try:  # checksums show accidents, and not whether kbuild wrote it
        artifact, inputs = _artifact(manifest, files), manifest["inputs"]
        asked = inputs.get("questions", [])
        if (
            all(map(_is_sound, artifact.kernels))
            and all(map(_is_sound, artifact.layouts))
            and len(artifact.kernels) == len(inputs["kernels"])
            and [[fact.owner, fact.member] for fact in artifact.layouts] == asked
        ):
            return artifact
    except (ValueError, KeyError, TypeError):
        pass
    raise DamagedEntry(f"{MANIFEST} does not describe an artifact")


def _are_counts(least: int, *values: object) -> bool:
    return all(type(value) is int and least <= value < 2**31 for value in values)


def _is_sound(part: CompiledKernel | Parameter | MemberLayout) -> bool:
    if isinstance(part, Parameter):
        kinds = type(part.is_pointer), type(part.element), type(part.declared)
        return kinds == (bool, str, str) and _are_counts(1, part.size, part.alignment)
    if not re.fullmatch(r"[\w$]*", part.symbol):
        return False
    if isinstance(part, MemberLayout):
        return _are_counts(0, part.offset) and _is_sound(part.type)
    used = (getattr(part, name) for name in (*RESOURCES, "max_threads", "barriers"))
    return (
        type(part.name) is str
        and len(part.cluster) in (0, 3)
        and _are_counts(1, *part.cluster)
        and _are_counts(0, *used)
        and all(map(_is_sound, part.parameters))
    )


def _artifact(manifest: Manifest, files: Mapping[str, bytes]) -> Artifact:
    kernels = tuple(
        CompiledKernel(
            **{
                **each,
                "parameters": tuple(Parameter(**parameter) for parameter in each["parameters"]),
                "cluster": tuple(each["cluster"]),
            }
        )
        for each in manifest["kernels"]
    )
    commands = tuple(map(tuple, manifest["commands"]))
    facts = tuple(
        MemberLayout(**{**f, "type": Parameter(**f["type"])}) for f in manifest.get("facts", ())
    )
    code = files[SOURCE], files[PTX].decode(), files[CUBIN]
    return Artifact(*code, kernels, commands, manifest["warnings"], facts)
