"""Where kbuild's own templates, recipes and lock are: in the package, or beside it."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent

TEMPLATES = _ROOT / "templates"
RECIPES = _ROOT / "recipes"
LOCK = _ROOT / "kbuild.lock"
