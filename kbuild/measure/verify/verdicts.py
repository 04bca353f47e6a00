"""Which artifacts have passed, and on what. It is kept in the cache, for `kbuild pack`."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from kbuild.base.errors import CannotRun, Location, refuse_newer
from kbuild.base.files import replace_file
from kbuild.build.render.memo import digest
from kbuild.build.results import CompiledConfig
from kbuild.measure.verify.python import function_file
from kbuild.plan.config import Config, configure
from kbuild.recipe.model import Recipe

FORMAT = 1
# No verdict depends on these. What those of the source change, the cubin shows.
_BESIDE_THE_POINT = (
    *("path", "project", "description", "version", "bench", "peers", "flops", "notes", "arch"),
    *("variants", "params", "include", "budget", "template_values"),
)


def short_digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def reference_files(recipe: Recipe) -> list[str]:
    files = filter(None, (function_file(code, recipe) for code in recipe.reference.values()))
    return list(map(digest, files))


def _meaning(value: object) -> object:
    """`value` without the places in the file that its parts came from."""
    if dataclasses.is_dataclass(value):
        names = [f.name for f in dataclasses.fields(value) if f.compare]
        left_out = _BESIDE_THE_POINT if isinstance(value, Recipe) else ()
        parts = ((name, getattr(value, name)) for name in names if name not in left_out)
        kept = ((name, part) for name, part in parts if not isinstance(part, Location))
        # Less what is unset, so that a key which kbuild gains later changes no digest.
        return [(name, _meaning(part)) for name, part in kept if part not in (None, "", (), {})]
    if isinstance(value, Mapping):
        return [(key, _meaning(item)) for key, item in value.items()]
    return list(map(_meaning, value)) if isinstance(value, tuple) else value


class VerdictStore:
    """Of one artifact, under its recipe's launches, cases, references and tolerances."""

    def __init__(self, recipe: Recipe, config: Config, built: CompiledConfig) -> None:
        if config.knobs:
            config = configure(recipe, {**config.variants, **config.params}, config.arch)
        standard = _meaning(config.recipe), reference_files(recipe)
        self._folder = built.cache.verdicts(recipe.name) / short_digest(
            built.artifact.cubin_digest, config.label, standard
        )

    def _path(self, status: str, *subject: object) -> Path:
        return self._folder / f"{status}-{short_digest(*subject)}.json"

    def _write(self, path: Path, **facts: str) -> None:
        self.devices()  # which refuses a later format
        with contextlib.suppress(CannotRun):  # a read-only cache still verifies
            replace_file(path, json.dumps({"format": FORMAT, **facts}).encode())

    def note_pass(self, device: str) -> None:
        """It has passed all of the recipe's cases."""
        self._write(self._path("pass", device), device=device)

    def note_failure(self, device: str, replay: str) -> None:
        self._write(self._failure(device, replay), device=device, replay=replay)

    def clear_failures(self, device: str, replays: Iterable[str]) -> None:
        """A failure stands until the very same case passes."""
        for replay in replays if self.failures() else ():
            with contextlib.suppress(OSError):
                self._failure(device, replay).unlink()

    def _failure(self, device: str, replay: str) -> Path:
        return self._path("fail", device, replay.partition(" --arch ")[2])  # from any folder

    def _read(self, status: str, key: str) -> list[str]:
        found = []
        for path in self._folder.glob(f"{status}-*.json"):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                facts = json.loads(path.read_bytes())
                refuse_newer(str(path), facts["format"], FORMAT)
                found.append(str(facts[key]))
        return sorted(found)

    def devices(self) -> list[str]:
        return self._read("pass", "device")

    def failures(self) -> list[str]:
        """The command that shows each."""
        return self._read("fail", "replay")
