"""Which artifacts have passed `verify`, on which devices. The cache keeps this for `pack`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from kbuild.base.errors import CannotRun, refuse_newer
from kbuild.base.files import replace_file
from kbuild.build.results import CompiledConfig
from kbuild.measure.verify.verdict_key import short_digest, verdict_key
from kbuild.plan.config import Config, configure
from kbuild.recipe.model import Recipe

FORMAT = 1


class VerdictStore:
    """The verdicts on one artifact, for its recipe's launches, cases, references and tolerances."""

    def __init__(self, recipe: Recipe, config: Config, built: CompiledConfig) -> None:
        if config.knobs:  # all values of the knobs share one artifact, and so one set of verdicts
            config = configure(recipe, {**config.variants, **config.params}, config.arch)
        key = verdict_key(config, built.artifact.cubin_digest)
        self._folder = built.cache.verdicts(recipe.name) / key

    def _path(self, status: str, *subject: object) -> Path:
        return self._folder / f"{status}-{short_digest(*subject)}.json"

    def _write(self, path: Path, **facts: str) -> None:
        self.devices()  # reading raises an error if a later kbuild wrote this folder
        with contextlib.suppress(CannotRun):  # a read-only cache still verifies
            replace_file(path, json.dumps({"format": FORMAT, **facts}).encode())

    def note_pass(self, device: str) -> None:
        """Record that the artifact has passed all of the recipe's cases on `device`."""
        self._write(self._path("pass", device), device=device)

    def note_failure(self, device: str, replay: str) -> None:
        """Record a failure, with the command that reproduces it."""
        self._write(self._failure_path(device, replay), device=device, replay=replay)

    def clear_failures(self, device: str, replays: Iterable[str]) -> None:
        """Forget the failures of these commands, which now pass. Any other failure stands."""
        if not self.failures():
            return
        for replay in replays:
            with contextlib.suppress(OSError):
                self._failure_path(device, replay).unlink()

    def _failure_path(self, device: str, replay: str) -> Path:
        # The recipe's path, which comes before --arch, depends on the working folder.
        _, _, options = replay.partition(" --arch ")
        return self._path("fail", device, options)

    def _read(self, status: str, key: str) -> list[str]:
        found = []
        for path in self._folder.glob(f"{status}-*.json"):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                facts = json.loads(path.read_bytes())
                refuse_newer(str(path), facts["format"], FORMAT)
                found.append(str(facts[key]))
        return sorted(found)

    def devices(self) -> list[str]:
        """Return the devices on which the artifact has passed."""
        return self._read("pass", "device")

    def failures(self) -> list[str]:
        """Return the command that reproduces each failure."""
        return self._read("fail", "replay")
