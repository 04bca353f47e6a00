"""Record the shapes that a program calls, in the form that `kbuild tune --shapes` reads."""

from __future__ import annotations

import os
import re
import warnings
from pathlib import Path

from kbuild.base.errors import UsageError, display_path
from kbuild.plan.config import Config
from kbuild.recipe.cases import describe, show
from kbuild.runtime.signature import PlanFunction, Values
from kbuild.runtime.strides import DENSE, passed_stride_name, stride_name
from kbuild.runtime.work import Work


class ShapeLog:
    """A file of shapes, to which any number of processes may add."""

    def __init__(self, path: object) -> None:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"`record_shapes` takes the path of a file, not {path!r}")
        self._path = Path(os.path.abspath(path))
        self._seen: set[str] = set()
        try:
            self._append("")
        except OSError as error:
            raise UsageError(self._problem(error), hint="name another file") from None

    def _append(self, text: str) -> None:
        # The system keeps one write to a file in append mode in one piece.
        with open(self._path, "ab", buffering=0) as file:
            file.write(text.encode())

    def _problem(self, error: OSError) -> str:
        return f"cannot record shapes in {display_path(self._path)}: {error.strerror}"

    def watching(self, plan: PlanFunction, config: Config) -> PlanFunction:
        """Return `plan`, recording each shape that it accepts. A repeated call is not planned."""

        def plan_and_record(values: Values) -> Work:
            work = plan(values)
            line = f"{config.recipe.name}: {describe(_bindings(config, values))}\n"
            if line not in self._seen:
                self._seen.add(line)
                try:
                    self._append(line)
                except OSError as error:  # A full disk must not stop the program.
                    warnings.warn(self._problem(error), stacklevel=1)
            return work

        return plan_and_record


def _bindings(config: Config, values: Values) -> dict[str, object]:
    """Return the variants, the sizes, and whatever is not the usual about a call's buffers."""
    recipe = config.recipe
    bindings: dict[str, object] = {
        name: value
        for name, value in config.variants.items()
        if re.fullmatch(r'[^\s,;#"]+', show(value))  # which is one word of the file
    }
    bindings |= {name: int(values[name]) for name in recipe.dimensions}
    for name, arg in recipe.scalars.items():
        if config.dtype(arg).kind != "float":
            bindings[name] = int(values[name])
    for arg in recipe.args:
        if arg.is_optional and not values[arg.given_name]:
            bindings[arg.given_name] = False
        for axis in recipe.strided_axes.get(arg.name, ()):
            if (stride := values[passed_stride_name(arg.name, axis)]) != DENSE:
                bindings[stride_name(arg.name, axis)] = stride
    return bindings
