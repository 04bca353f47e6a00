"""The project's own Python modules, which `modules` in kbuild.toml adds to a package."""

from __future__ import annotations

import ast
import keyword
import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from kbuild.base.errors import Location, RecipeError, display_path, suggest
from kbuild.base.files import read_text
from kbuild.recipe.model import Project, Word

# What every package has at its top: names in its `__init__`, and the stems of its files.
_EXPORTS = ("load", "ArgumentError", "DeviceError")
_RESERVED = (*_EXPORTS, "annotations", "kernels", "manifest", "metadata", "py", "_plans")
_PRIVATE = re.compile(r"__|_kbuild|_[A-Z]")


@dataclass(frozen=True)
class Import:
    """One name that a module imports."""

    name: str  # as in `import a.b` or `from a import b`; it starts with "." if it is the package's
    where: Location


@dataclass(frozen=True)
class Modules:
    files: Mapping[str, bytes]  # by their paths inside the package
    names: tuple[str, ...]  # of the modules and subpackages at the package's top
    imports: tuple[Import, ...]
    requires: tuple[str, ...]

    def missing_imports(self, package: str, functions: Collection[str]) -> list[str]:
        """Return a warning for each import of something that is not in the package."""
        known = {*_EXPORTS, *functions, *self.names}
        found = []
        for each in self.imports:
            top, _, rest = each.name.partition(".")
            name = rest.partition(".")[0]
            if top in ("", package) and name[:1].isalpha() and name not in known:
                found.append(f"{each.where}: this imports `{name}`, which is not in the package")
        return found

    def refuse_absolute_imports(self, package: str) -> None:
        for each in self.imports:
            if each.name.partition(".")[0] == package:
                message = f"the `kernels` library imports `{package}` under another name"
                raise RecipeError(message, each.where, "use a relative import: from . import …")


def read_modules(project: Project, functions: Collection[str]) -> Modules:
    """Read and check the modules. `functions` are the names of the package's kernels."""
    files: dict[str, bytes] = {}
    imports: list[Import] = []
    owners: dict[str, Path] = {}
    names = set()
    for word in project.modules:
        assert project.file
        for top in _top_level_paths(project.file.parent, word):
            name = top.name.partition(".")[0]
            is_module = False
            for path in _files_below(top, word):
                inside = path.relative_to(top.parent)
                if path.suffix == ".py":
                    is_module = True
                    text = read_text(path)
                    imports += _imports(path, text, depth=len(inside.parts))
                    files[inside.as_posix()] = text.encode()
                else:
                    files[inside.as_posix()] = _read_data(path, word)
            _check_name(top, name, is_module, functions, word)
            first = owners.setdefault(top.name.removesuffix(".py"), top)
            if first != top:
                message = f"{display_path(first)} and {display_path(top)} have the same name"
                raise RecipeError(message, word.where, "rename one of them")
            if is_module:
                names.add(name)
    requires = tuple(map(_requirement, project.requires))
    return Modules(files, tuple(sorted(names)), tuple(dict.fromkeys(imports)), requires)


def _top_level_paths(root: Path, word: Word) -> list[Path]:
    """Return what one entry of `modules` puts at the package's top."""
    path = Path(os.path.normpath(root / word.text))
    if not os.path.exists(path):
        siblings = [str(Path(word.text).parent / each.name) for each in path.parent.glob("*")]
        hint = suggest(word.text, siblings) or "a relative path starts at the folder of this file"
        raise RecipeError(f"there is no file or folder `{word.text}`", word.where, hint)
    if not path.is_dir():
        if path.suffix not in (".py", ".pyi"):
            raise RecipeError(f"`{word.text}` is not a Python file or a folder", word.where)
        return [path]
    if root.resolve().is_relative_to(path.resolve()):
        hint = "name the Python files, or move them to a folder of their own"
        raise RecipeError("this folder holds the whole project", word.where, hint)
    if not any(file.suffix == ".py" for file in _files_below(path, word)):
        raise RecipeError(f"there are no Python files in `{word.text}`", word.where)
    return [path] if (path / "__init__.py").is_file() else _children(path, word)


def _children(folder: Path, word: Word) -> list[Path]:
    """List a folder, without hidden files, editors' backups and what Python has compiled."""
    try:
        children = sorted(folder.iterdir())
    except OSError as error:
        message = f"cannot read {display_path(folder)}: {error.strerror}"
        raise RecipeError(message, word.where) from None
    return [
        child
        for child in children
        if not child.name.startswith(".") and not child.name.endswith(("__pycache__", ".pyc", "~"))
    ]


def _files_below(path: Path, word: Word) -> Iterator[Path]:
    if not path.name.isprintable() or "\\" in path.name:
        raise RecipeError(f"a package cannot hold a file named {path.name!r}", word.where)
    if os.path.isfile(path):
        yield path
    elif not os.path.isdir(path):
        raise RecipeError(f"{display_path(path)} is not a file or a folder", word.where)
    elif any(path.samefile(parent) for parent in path.parents):
        raise RecipeError(f"{display_path(path)} is a link to a folder above it", word.where)
    else:
        for child in _children(path, word):
            yield from _files_below(child, word)


def _read_data(path: Path, word: Word) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        message = f"cannot read {display_path(path)}: {error.strerror}"
        raise RecipeError(message, word.where) from None


def _check_name(
    top: Path, name: str, is_module: bool, functions: Collection[str], word: Word
) -> None:
    shown, hint = display_path(top), "rename it"
    if name in functions:
        raise RecipeError(f"{shown} has the name of the kernel `{name}`", word.where, hint)
    if name in _RESERVED or _PRIVATE.match(name):
        raise RecipeError(f"{shown} has a name that the package itself uses", word.where, hint)
    is_importable = top.name.removesuffix(".py").isidentifier() and not keyword.iskeyword(name)
    if is_module and not is_importable:
        raise RecipeError(f"{shown} has a name that Python cannot import", word.where, hint)


def _imports(path: Path, text: str, depth: int) -> Iterator[Import]:
    """Check a module's syntax, and yield its imports. `depth` dots lead to the package's top."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text.encode())
            compile(tree, path, "exec", dont_inherit=True)  # Some errors are found only here.
    except SyntaxError as error:
        where = Location.of_line(path, text, error.lineno or 1)
        raise RecipeError(f"bad Python: {error.msg}", where) from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise RecipeError(f"bad Python: {error}", Location(path, text)) from None

    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        where = Location.of_line(path, text, node.lineno)
        prefix = ""
        if isinstance(node, ast.ImportFrom):
            if node.level > depth:
                hint = "one dot is the folder that this file has in the package"
                raise RecipeError("this import reaches outside the package", where, hint)
            if 0 < node.level < depth:
                continue
            prefix = "." if node.level else ""
            if node.module:
                prefix += f"{node.module}."
        yield from (Import(prefix + alias.name, where) for alias in node.names)


def _requirement(word: Word) -> str:
    try:
        if word.text.isprintable():
            return str(Requirement(word.text))
    except InvalidRequirement:
        pass
    hint = 'write it as for pip, such as "torch>=2.8"'
    raise RecipeError(f"{word.text!r} is not a requirement", word.where, hint)
