"""A package as a wheel."""

from __future__ import annotations

import base64
import hashlib
import io
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import kbuild
from kbuild.deliver.pack.contents import Contents, Variant, checksum
from kbuild.deliver.pack.names import fill
from kbuild.deliver.pack.spelling import PythonSpeller
from kbuild.plan.lock.choose import likeness
from kbuild.recipe.model import Recipe
from kbuild.runtime.dtypes import DTYPES

_VENDORED = ("runtime/*.py",)
_TAG = "py3-none-any"


@dataclass(frozen=True)
class _Function:
    recipe: Recipe
    parameters: Sequence[str]
    call: str
    returns: str


def _function(recipe: Recipe, variants: Sequence[Variant]) -> _Function:
    arguments, required, optional, keywords = variants[0].arguments, [], list[str](), list[str]()
    roles = [each.role == "out" for each in arguments]
    for position, each in enumerate(arguments):
        if each.role == "out":
            # Positions are those of `args`, so one ahead of an input goes by its name alone.
            (optional if roles == sorted(roles) else keywords).append(
                f"{each.name}: _Array | None = None"
            )
        else:
            kinds = {DTYPES[variant.arguments[position].dtype].kind for variant in variants}
            required.append(
                f"{each.name}: {'_Array' if each.sizes is not None else ' | '.join(sorted(kinds))}"
            )
    told = [
        {size.dimension for a in v.arguments if a.role != "out" for size in a.sizes or () if size}
        for v in variants
    ]
    untold = [name for name in recipe.dimensions if not all(name in each for each in told)]
    keywords += [f"{name}: int | None = None" for name in untold]
    for name in recipe.variants:
        values = dict.fromkeys(variant.choices[name] for variant in variants)
        is_float = any(isinstance(value, float) for value in values)
        kind = "float" if is_float else f"_Literal[{', '.join(map(repr, values))}]"
        keywords.append(f"{name}: {kind} | None = None")
    passed = [*(each.name for each in arguments), *(f"{name}={name}" for name in untold)]
    choices = "".join(f"{name}, " for name in recipe.variants)
    count = sum(each.role in ("out", "inout") for each in arguments)
    return _Function(
        recipe,
        [*required, *optional, "*", *keywords, "stream: object = None"],
        f"[{recipe.name!r}, {choices}].call({', '.join([*passed, 'stream=stream'])})",
        f"tuple[{', '.join(['_Array'] * count)}]" if count > 1 else "_Array" if count else "None",
    )


def _runtime(package: str) -> dict[str, bytes]:
    top = Path(kbuild.__file__).parent
    files = {f"{package}/_kbuild/__init__.py": b""}
    for path in sorted(path for pattern in _VENDORED for path in top.glob(pattern)):
        text = re.sub(r"\bfrom kbuild\.", f"from {package}._kbuild.", path.read_text("utf-8"))
        files[f"{package}/_kbuild/{path.relative_to(top)}"] = text.encode()
    return files


def package_files(contents: Contents) -> dict[str, bytes]:
    name, files = contents.name, _runtime(contents.name)
    images = []
    for index, image in enumerate(contents.images):
        files |= {f"{name}/kernels/{index}.{kind}": data for kind, data in image.files.items()}
        images.append([(f"kernels/{index}.{k}", checksum(d)) for k, d in image.files.items()])
    filters = {"repr": repr, "likeness": likeness}
    spellers = list(map(PythonSpeller, contents.scripts))
    files[f"{name}/_plans.py"] = fill(
        "plans.py.j2", filters, package=contents, spellers=spellers, images=images
    )
    functions = [_function(recipe, variants) for recipe, variants in contents.functions]
    files[f"{name}/__init__.py"] = fill(
        "init.py.j2", filters, package=contents, functions=functions
    )
    return {**files, f"{name}/py.typed": b""}


def wheel_name(contents: Contents) -> str:
    return f"{contents.name}-{contents.version}-{_TAG}.whl"


def make_wheel(contents: Contents, package: Mapping[str, bytes]) -> bytes:
    """It holds no time, so equal contents give equal bytes."""
    info, files = f"{contents.name}-{contents.version}.dist-info", dict(sorted(package.items()))
    headers = {
        "METADATA": {
            "Metadata-Version": "2.1",
            "Name": contents.name,
            "Version": contents.version,
            "Summary": "CUDA kernels",
            "Requires-Python": ">=3.10",
        },
        "WHEEL": {
            "Wheel-Version": "1.0",
            "Generator": "kbuild",
            "Root-Is-Purelib": "true",
            "Tag": _TAG,
        },
    }
    for file, fields in headers.items():
        files[f"{info}/{file}"] = "".join(f"{k}: {v}\n" for k, v in fields.items()).encode()
    record = ""
    for path, data in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        record += f"{path},sha256={digest},{len(data)}\n"
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as wheel:
        for path, data in files.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return archive.getvalue()
