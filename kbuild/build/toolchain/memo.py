"""Remember what a compiler said about itself, so that a cached compile need not start it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from kbuild.base.errors import CannotRun
from kbuild.base.files import replace_file
from kbuild.base.record import record

CompilerInfo = dict[str, Any]


def _stamp(path: str) -> list[int]:
    # The change time is the field that no tool can set back.
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


@record
class CompilerMemo:
    """Remembers what a compiler said about itself, for as long as its files are unchanged."""

    folder: Path

    def recall(
        self, key: Iterable[object], query: Callable[[], tuple[CompilerInfo, list[Path]]]
    ) -> CompilerInfo:
        """Return the information stored under `key`, or else call `query` and store its answer.

        `query` returns the information, and the files whose change makes it out of date.
        """
        digest = hashlib.sha256(json.dumps([str(part) for part in key]).encode()).hexdigest()
        file = self.folder / f"{digest[:32]}.json"
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            saved = json.loads(file.read_bytes())
            if all(_stamp(path) == stamp for path, stamp in saved["stamps"].items()):
                return dict(saved["facts"])
        info, files = query()
        stamps = {str(path): _stamp(str(path)) for path in files}
        with contextlib.suppress(CannotRun):  # a read-only cache only costs asking again
            replace_file(file, json.dumps({"stamps": stamps, "facts": info}).encode())
        return info
