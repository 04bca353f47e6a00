"""Fill in the Jinja templates of a package's Python and C files."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import jinja2

from kbuild.deliver.pack.names import identifier


@functools.cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def fill(template: str, filters: dict[str, Any], **values: object) -> bytes:
    environment = _environment()
    environment.filters.update(filters, identifier=identifier)
    return environment.get_template(template).render(values).encode()
