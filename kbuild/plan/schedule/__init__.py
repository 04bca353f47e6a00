"""The schedules that a recipe can use. `kbuild.recipe.schedule` has their protocol.

To add `[NAME]`, write a package NAME here, with a module `schedule.py` that defines a subclass of
`Schedule`, and list that class below.
"""

from collections.abc import Callable
from importlib import import_module

from kbuild.recipe.schedule import Schedule


def _imported_on_use(package: str, class_name: str) -> Callable[[], type[Schedule]]:
    return lambda: getattr(import_module(f"{__name__}.{package}.schedule"), class_name)


SCHEDULES = {
    "reduction": _imported_on_use("reduction", "Reduction"),
    "compute": _imported_on_use("compute", "Compute"),
    "tiling": _imported_on_use("tiling", "Tiling"),
}
