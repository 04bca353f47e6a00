"""A package as a wheel."""

from __future__ import annotations

import base64
import hashlib
import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import kbuild
from kbuild.deliver.pack.contents import Contents, Variant, checksum
from kbuild.deliver.pack.names import fill
from kbuild.deliver.printers.python import PythonPrinter, preamble
from kbuild.recipe.model import Recipe
from kbuild.runtime.dtypes import DTYPES

_TAG = "py3-none-any"


@dataclass(frozen=True)
class _PythonFunction:
    recipe: Recipe
    parameters: Sequence[str]
    call: str
    returns: str


def _dimensions_to_pass(recipe: Recipe, variants: Sequence[Variant]) -> list[str]:
    """Return the dimensions that, in some variant, cannot be inferred from the inputs' shapes."""
    inferred = set(recipe.dimensions)
    for variant in variants:
        inputs = (argument for argument in variant.arguments if argument.role != "out")
        inferred &= {size.dimension for argument in inputs for size in argument.sizes if size}
    return [name for name in recipe.dimensions if name not in inferred]


def _parameters(recipe: Recipe, variants: Sequence[Variant]) -> list[str]:
    arguments = variants[0].arguments
    inputs = []
    outputs = []
    for position, argument in enumerate(arguments):
        if argument.role == "out":
            outputs.append(f"{argument.name}: _Array | None = None")
        elif argument.is_buffer:
            inputs.append(f"{argument.name}: _Array")
        else:
            kinds = {DTYPES[variant.arguments[position].dtype].kind for variant in variants}
            inputs.append(f"{argument.name}: {' | '.join(sorted(kinds))}")
    keywords = [f"{name}: int | None = None" for name in _dimensions_to_pass(recipe, variants)]
    for name in recipe.variants:
        values = dict.fromkeys(variant.choices[name] for variant in variants)
        is_float = any(isinstance(value, float) for value in values)
        kind = "float" if is_float else f"_Literal[{', '.join(map(repr, values))}]"
        keywords.append(f"{name}: {kind} | None = None")
    keywords.append("stream: object = None")
    # Positions are those of `args`. So outputs can go by position only if they all come last.
    if all(argument.role == "out" for argument in arguments[len(inputs) :]):
        return [*inputs, *outputs, "*", *keywords]
    return [*inputs, "*", *outputs, *keywords]


def _function(recipe: Recipe, variants: Sequence[Variant]) -> _PythonFunction:
    arguments = variants[0].arguments
    passed = [argument.name for argument in arguments]
    passed += [f"{name}={name}" for name in (*_dimensions_to_pass(recipe, variants), "stream")]
    key = "".join(f"{name}, " for name in (repr(recipe.name), *recipe.variants))
    results = ["_Array" for argument in arguments if argument.is_output]
    returns = f"tuple[{', '.join(results)}]" if len(results) > 1 else "".join(results) or "None"
    call = f"[{key}].call({', '.join(passed)})"
    return _PythonFunction(recipe, _parameters(recipe, variants), call, returns)


def _runtime(package: str) -> dict[str, bytes]:
    files = {f"{package}/_kbuild/__init__.py": b""}
    for path in sorted(Path(kbuild.__file__).with_name("runtime").glob("*.py")):
        files[f"{package}/_kbuild/runtime/{path.name}"] = path.read_bytes()
    return files


def package_files(contents: Contents) -> dict[str, bytes]:
    name = contents.name
    files = _runtime(name)
    images = []
    for index, image in enumerate(contents.images):
        own = {f"kernels/{index}.{kind}": data for kind, data in image.files.items()}
        files |= {f"{name}/{path}": data for path, data in own.items()}
        images.append([(path, checksum(data)) for path, data in own.items()])
    planners = [
        PythonPrinter(planner).function(f"planner_{number}")
        for number, planner in enumerate(contents.planners)
    ]
    filters = {"repr": repr}
    files[f"{name}/_plans.py"] = fill(
        "plans.py.j2",
        filters,
        package=contents,
        preamble=preamble("._kbuild.runtime"),
        planners=planners,
        images=images,
    )
    functions = [_function(recipe, variants) for recipe, variants in contents.functions]
    files[f"{name}/__init__.py"] = fill(
        "init.py.j2", filters, package=contents, functions=functions
    )
    return {**files, f"{name}/py.typed": b""}


def wheel_name(contents: Contents) -> str:
    return f"{contents.name}-{contents.version}-{_TAG}.whl"


def make_wheel(contents: Contents, package: Mapping[str, bytes]) -> bytes:
    """The archive holds no timestamps, so equal contents give equal bytes."""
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
