"""How results become JSON. Every command's `--json` output is made here, from dataclasses.

A dataclass becomes an object with a key for each field, so a result's field names are public.
`field(metadata=...)` changes how one field is written.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Annotated, Any

from kbuild.base.errors import CannotRun, KbuildError
from kbuild.base.record import record

SCHEMA = 1

# The key is left out while the field is None.
OPTIONAL = {"json": "optional"}
# The field is a dataclass or a mapping, whose keys are written among those of its owner.
INLINE = {"json": "inline"}

# Names and their values, such as a configuration's params or the sizes of a case.
Bindings = Mapping[str, object]
# When saved results are read, a number must lie between 0 and 2**63, or in the range given here.
Positive = Annotated[float, (1e-9, 2**63)]
Unbounded = Annotated[int, (0, math.inf)]


@record
class ErrorResult:
    message: str
    hint: str = ""
    file: str | None = None
    line: int | None = None
    column: int | None = None

    @classmethod
    def of(cls, error: KbuildError) -> ErrorResult:
        where = error.where
        if where is None or where.path is None:
            return cls(error.message, error.hint)
        return cls(error.message, error.hint, str(where.path), where.line, where.column)


def status_of(error: KbuildError | None, good: str = "ok", bad: str = "failed") -> str:
    """Return the `status` of a result whose work ended with `error`."""
    if error is None:
        return good
    return "not_run" if isinstance(error, CannotRun) else bad


def to_json(value: object) -> Any:
    """Return `value` as strict JSON data.

    NaN, the infinities, paths, and dataclasses that define `__str__` are written as their text.
    """
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if not is_dataclass(value) or any("__str__" in vars(t) for t in type(value).__mro__[:-1]):
        return str(value)
    written: dict[str, Any] = {}
    for each in fields(value):
        item = to_json(getattr(value, each.name))
        if each.metadata == INLINE:
            written.update(item or {})
        elif item is not None or each.metadata != OPTIONAL:
            written[each.name] = item
    return written


def json_document(
    results: Sequence[object], errors: Sequence[KbuildError], sections: Sequence[object] = ()
) -> str:
    """Return a command's whole output. The fields of `sections` are written beside `results`."""
    distinct = {str(error): ErrorResult.of(error) for error in errors}
    document = {
        "schema": SCHEMA,
        "ok": not errors,
        "results": to_json(results),
        "errors": to_json(list(distinct.values())),
    }
    for section in sections:
        document.update(to_json(section))
    return json.dumps(document, indent=2)
