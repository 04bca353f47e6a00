"""A package as a repository for Hugging Face's `kernels` library."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Mapping

from packaging.version import Version

from kbuild.base.errors import UsageError
from kbuild.deliver.pack.contents import Contents, checksum
from kbuild.deliver.pack.modules import Modules
from kbuild.hardware.target import Arch

# The build variant that names no version of torch, of CUDA or of the C++ ABI.
VARIANT = "build/torch-cuda"


def check_repository(name: str, modules: Modules) -> None:
    if len(name) < 2:
        hint = "pass --name with two characters or more"
        raise UsageError(f"the `kernels` library does not accept the name `{name}`", hint=hint)
    modules.refuse_absolute_imports(name)


def metadata(contents: Contents, files: Mapping[str, bytes]) -> bytes:
    """Return metadata.json, given the variant's other files by their paths inside it."""
    digests = {
        path: base64.b64encode(hashlib.sha256(data).digest()).decode()
        for path, data in sorted(files.items())
    }
    arches = sorted({image.build.config.arch for image in contents.images})
    fields = {
        "name": contents.name.replace("_", "-"),
        # The library imports the package under this name, so no other build may have it.
        "id": f"_{contents.name}_cuda_{checksum(json.dumps(digests).encode())[:16]}",
        "version": Version(contents.version).major,
        "license": contents.license or "unknown",
        # The library refuses to load a package that lists anything but a few names of its own.
        "python-depends": [],
        "backend": {"type": "cuda", "archs": list(map(_capability, arches))},
        "digest": {"algorithm": "sha256", "files": digests},
    }
    return f"{json.dumps(fields, indent=1)}\n".encode()


def _capability(arch: Arch) -> str:
    """Spell an architecture as TORCH_CUDA_ARCH_LIST does. One with no suffix comes with PTX."""
    return f"{arch.number // 10}.{arch.number % 10}{arch.suffix or '+PTX'}"
