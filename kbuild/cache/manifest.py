"""An entry's key and its manifest."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from kbuild.config import Config
from kbuild.toolchain.artifact import Artifact, Fact, Kernel, Parameter

FORMAT = 1
MANIFEST, SOURCE, PTX, CUBIN = "manifest.json", "source.cu", "kernel.ptx", "kernel.cubin"

Manifest = dict[str, Any]


class Damaged(Exception):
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
        **({"facts": list(map(asdict, artifact.facts))} if artifact.facts else {}),
        "warnings": artifact.log,
        "files": {name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
    }
    text = json.dumps({**manifest, "checksum": _digest(manifest)}, indent=1, sort_keys=True)
    return {**files, MANIFEST: f"{text}\n".encode()}


def decode_manifest(data: bytes, key: str) -> Manifest:
    try:
        manifest: Manifest = json.loads(data)
        intact = manifest.pop("checksum") == _digest(manifest)
        found = make_key(manifest["recipe"], manifest["version"], manifest["inputs"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Damaged(f"{MANIFEST} cannot be read") from None
    if not intact:
        raise Damaged(f"{MANIFEST} does not match its checksum")
    if found != key:
        raise Damaged(f"{MANIFEST} belongs to another key")
    return manifest


def decode(manifest: Manifest, files: Mapping[str, bytes]) -> Artifact:
    for name, data in files.items():
        if hashlib.sha256(data).hexdigest() != manifest["files"][name]:
            raise Damaged(f"{name} does not match its checksum")
    kernels = tuple(
        Kernel(
            **{
                **fields,
                "parameters": tuple(Parameter(**each) for each in fields["parameters"]),
                "cluster": tuple(fields["cluster"]),
            }
        )
        for fields in manifest["kernels"]
    )
    commands = tuple(map(tuple, manifest["commands"]))
    facts = tuple(Fact(**{**f, "type": Parameter(**f["type"])}) for f in manifest.get("facts", ()))
    code = files[SOURCE], files[PTX].decode(), files[CUBIN]
    return Artifact(*code, kernels, commands, manifest["warnings"], facts)
