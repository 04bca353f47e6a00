"""An entry's key and its manifest."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from kbuild.base.errors import refuse_newer
from kbuild.plan.artifact import RESOURCES, Artifact, CompiledKernel, MemberLayout, Parameter
from kbuild.plan.config import Config

FORMAT = 1
MANIFEST, SOURCE, PTX, CUBIN = "manifest.json", "source.cu", "kernel.ptx", "kernel.cubin"
FILES = (MANIFEST, SOURCE, PTX, CUBIN)

Manifest = dict[str, Any]
_FIELD_TYPES = {
    **dict.fromkeys(("inputs", "variants", "params", "files"), dict),
    "kernels": list,
    "commands": list,
    "warnings": str,
}


class DamagedEntry(Exception):
    """An entry is not what its manifest says."""


def _digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, check_circular=False)
    return hashlib.sha256(text.encode()).hexdigest()


def make_key(recipe: str, version: str, inputs: Mapping[str, Any]) -> str:
    return _digest({"format": FORMAT, "recipe": recipe, "version": version, "inputs": inputs})


def encode(config: Config, inputs: Mapping[str, Any], artifact: Artifact) -> dict[str, bytes]:
    """Return an entry's files. They hold no time and no path, so equal inputs give equal bytes."""
    recipe, version = config.recipe.name, config.recipe.version
    files = {SOURCE: artifact.source, PTX: artifact.ptx_bytes, CUBIN: artifact.cubin}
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
        "warnings": artifact.log,
        "files": {name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
    }
    if artifact.layouts:
        manifest["facts"] = list(map(_stored_layout, artifact.layouts))
    text = json.dumps({**manifest, "checksum": _digest(manifest)}, indent=1, sort_keys=True)
    return {**files, MANIFEST: f"{text}\n".encode()}


def _stored_layout(layout: MemberLayout) -> dict[str, Any]:
    """Leave out a field that is not used, since an earlier kbuild may share the cache."""
    stored = asdict(layout)
    if not layout.item_size:
        del stored["item_size"]
    return stored


def decode_manifest(data: bytes, key: str) -> Manifest:
    try:
        manifest: Manifest = json.loads(data)
        refuse_newer(f"the cache entry {key[:12]}", manifest["format"], FORMAT)
        checksum = manifest.pop("checksum")
        intact = checksum == _digest(manifest)
        found = make_key(manifest["recipe"], manifest["version"], manifest["inputs"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise DamagedEntry(f"{MANIFEST} cannot be read") from None
    if not intact:
        raise DamagedEntry(f"{MANIFEST} does not match its checksum")
    if found != key:
        raise DamagedEntry(f"{MANIFEST} belongs to another key")
    if not all(type(manifest.get(name)) is kind for name, kind in _FIELD_TYPES.items()):
        raise DamagedEntry(f"{MANIFEST} is not a manifest")
    return manifest


def decode(manifest: Manifest, files: Mapping[str, bytes]) -> Artifact:
    for name in (SOURCE, PTX, CUBIN):
        if hashlib.sha256(files[name]).hexdigest() != manifest["files"].get(name):
            raise DamagedEntry(f"{name} does not match its checksum")
    # Checksums catch accidents, but do not show that kbuild wrote the entry. So check its values.
    try:
        artifact, inputs = _artifact(manifest, files), manifest["inputs"]
        if not artifact.ptx_bytes.isascii():  # it must be UTF-8, and this test is the quicker
            artifact.ptx_bytes.decode()
        layout_queries = inputs.get("questions", [])
        if (
            all(map(_is_valid_kernel, artifact.kernels))
            and all(map(_is_valid_layout, artifact.layouts))
            and len(artifact.kernels) == len(inputs["kernels"])
            and [[layout.owner, layout.member] for layout in artifact.layouts] == layout_queries
        ):
            return artifact
    except (ValueError, KeyError, TypeError):
        pass
    raise DamagedEntry(f"{MANIFEST} does not describe an artifact")


def _are_counts(values: Iterable[object], least: int) -> bool:
    return all(type(value) is int and least <= value < 2**31 for value in values)


def _is_symbol(text: str) -> bool:
    return bool(re.fullmatch(r"[\w$]*", text))


def _is_valid_parameter(parameter: Parameter) -> bool:
    return (
        type(parameter.is_pointer) is bool
        and type(parameter.element) is str
        and type(parameter.declared) is str
        and _are_counts((parameter.size, parameter.alignment), least=1)
    )


def _is_valid_layout(layout: MemberLayout) -> bool:
    return (
        _is_symbol(layout.symbol)
        and _are_counts((layout.offset, layout.item_size), least=0)
        and _is_valid_parameter(layout.type)
    )


def _is_valid_kernel(kernel: CompiledKernel) -> bool:
    resources = (getattr(kernel, name) for name in (*RESOURCES, "max_threads", "barriers"))
    return (
        _is_symbol(kernel.symbol)
        and type(kernel.name) is str
        and len(kernel.cluster) in (0, 3)
        and _are_counts(kernel.cluster, least=1)
        and _are_counts(resources, least=0)
        and all(map(_is_valid_parameter, kernel.parameters))
    )


def _kernel(stored: Mapping[str, Any]) -> CompiledKernel:
    parameters = tuple(Parameter(**parameter) for parameter in stored["parameters"])
    fields = {**stored, "parameters": parameters, "cluster": tuple(stored["cluster"])}
    return CompiledKernel(**fields)


def _layout(stored: Mapping[str, Any]) -> MemberLayout:
    return MemberLayout(**{**stored, "type": Parameter(**stored["type"])})


def _artifact(manifest: Manifest, files: Mapping[str, bytes]) -> Artifact:
    return Artifact(
        source=files[SOURCE],
        ptx_bytes=files[PTX],
        cubin=files[CUBIN],
        cubin_digest=manifest["files"][CUBIN],
        kernels=tuple(map(_kernel, manifest["kernels"])),
        commands=tuple(map(tuple, manifest["commands"])),
        log=manifest["warnings"],
        layouts=tuple(map(_layout, manifest.get("facts", ()))),
    )
