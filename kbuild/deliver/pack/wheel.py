"""A package as a wheel."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

import kbuild
from kbuild.deliver.pack.contents import Contents, checksum
from kbuild.deliver.pack.functions import INIT_FILTERS, python_function
from kbuild.deliver.pack.render import fill
from kbuild.deliver.printers.python import PythonPrinter, preamble
from kbuild.deliver.printers.python_rule import rule_function

_TAG = "py3-none-any"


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
    planners += [
        rule_function(f"rule_{number}", packaged.rule)
        for number, packaged in enumerate(contents.rules)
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
    functions = [python_function(recipe, variants) for recipe, variants in contents.functions]
    files[f"{name}/__init__.py"] = fill(
        "init.py.j2", filters | INIT_FILTERS, package=contents, functions=functions
    )
    if modules := contents.modules.names:
        files[f"{name}/__init__.py"] += fill("modules.py.j2", filters, names=modules)
    files |= {f"{name}/{path}": data for path, data in contents.modules.files.items()}
    return {**files, f"{name}/py.typed": b""}


def wheel_name(contents: Contents) -> str:
    return f"{contents.name}-{contents.version}-{_TAG}.whl"


def make_wheel(contents: Contents, package: Mapping[str, bytes]) -> bytes:
    """The archive holds no timestamps, so equal contents give equal bytes."""
    info, files = f"{contents.name}-{contents.version}.dist-info", dict(sorted(package.items()))
    metadata = [
        "Metadata-Version: 2.1",
        f"Name: {contents.name}",
        f"Version: {contents.version}",
        "Summary: CUDA kernels",
        "Requires-Python: >=3.10",
        *(f"Requires-Dist: {requirement}" for requirement in contents.modules.requires),
    ]
    if contents.license:
        metadata.append(f"License: {contents.license}")
    about = ["Wheel-Version: 1.0", "Generator: kbuild", "Root-Is-Purelib: true", f"Tag: {_TAG}"]
    for file, lines in (("METADATA", metadata), ("WHEEL", about)):
        files[f"{info}/{file}"] = "".join(f"{line}\n" for line in lines).encode()
    record = io.StringIO()
    writer = csv.writer(record, lineterminator="\n")
    for path, data in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        writer.writerow((path, f"sha256={digest}", len(data)))
    writer.writerow((f"{info}/RECORD", "", ""))
    files[f"{info}/RECORD"] = record.getvalue().encode()
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as wheel:
        for path, data in files.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return archive.getvalue()
