"""Where the rest of a repository defines a macro or a function that a source does not."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kbuild.build.toolchain.cpp import seems_to_define
from kbuild.deliver.adopt.header_templates import Setting
from kbuild.deliver.adopt.preprocess import Preprocessed
from kbuild.deliver.adopt.python_callers import PythonCallers

_STEM = 4  # the letters of a header's name that its macros share, as FFTW_PI does with fftw3.h


@dataclass(frozen=True)
class Definition:
    file: Path
    line: int
    value: str


@dataclass(frozen=True, eq=False)
class MacroSources:
    path: Path
    source: Preprocessed
    python: PythonCallers
    files_naming: Callable[[str], Mapping[Path, bytes]]  # among the other C++ files nearby

    def __deepcopy__(self, memo: object) -> MacroSources:
        """Every copy of a draft shares it."""
        return self

    def definition_nearby(self, name: str) -> Definition | None:
        """Return the constant that other files define a macro as, if they all agree on it."""
        pattern = rb"(?m)^[ \t]*#[ \t]*define[ \t]+%b[ \t]+(.*?)\s*(?://.*|/\*.*)?$"
        found = [
            Definition(file, content.count(b"\n", 0, each.start()) + 1, each[1].decode("latin-1"))
            for file, content in self.files_naming(name).items()
            for each in re.finditer(pattern % re.escape(name.encode()), content)
        ]
        values = {each.value for each in found}
        return found[0] if len(values) == 1 and re.fullmatch(r"[\w.+-]+", found[0].value) else None

    def file_defining(self, name: str) -> Path | None:
        """Return the nearest `.cu` file that has the body of a device function."""
        for file, content in self.files_naming(name.rpartition("::")[2]).items():
            if file.suffix == ".cu" and seems_to_define(content.decode("latin-1"), name):
                return file
        return None

    def setting(self, name: str) -> Setting | None:
        """Return what a header that the project's build would write says of a macro."""
        settings = (each.setting(name) for each in self.source.header_templates.values())
        return next(filter(None, settings), None)

    def is_configured_on(self, name: str) -> bool:
        setting = self.setting(name)
        return setting is not None and setting.value is not None

    def may_be_configured(self, name: str) -> bool:
        return any(each.may_define(name) for each in self.source.header_templates.values())

    def why_no_header_defines(self, name: str, missing: Sequence[str]) -> str:
        """Return the reason why none of the missing headers defines a macro, if there is one."""
        if self.may_be_configured(name):
            return ""
        if name in self.source.build_options:
            return "it is an option of the project's build"
        if name in self.source.commented_macros:
            return "the project has its `#define` commented out"
        others = [each for each in missing if each not in self.source.header_templates]
        if missing and not others:
            return "the templates of the missing headers do not have it"
        are_foreign = bool(others) and all(self._is_foreign(each, name) for each in others)
        if name in self.source.defined_macros and are_foreign:
            return "it is the project's own, and the missing headers are other projects'"
        return ""

    def _is_foreign(self, header: str, macro: str) -> bool:
        """Return whether a header is another project's, and the macro is not named after that."""
        library, _, rest = header.partition("/")
        folders = (self.path.parent, *self.source.include_folders)
        if rest:
            is_own = any(os.path.isdir(folder / library) for folder in folders)
        else:
            is_own = header not in self.source.installed_headers or "config" in header.lower()
        return not is_own and library[:_STEM].upper() not in macro
