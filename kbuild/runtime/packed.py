"""What a wheel needs besides the rest of the runtime: its images, planners and kernels."""

from __future__ import annotations

import functools
import hashlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from .card import Card, cubin_runs_on
from .choice import TunedChoice, planning_with_lock
from .errors import ArgumentError, DeviceError
from .kernel import Kernel
from .signature import PlanFunction, Signature

# A printed planner takes the card and what reads the image, and returns the function that plans.
PrintedPlanner = Callable[[Card, Callable[[], bytes]], PlanFunction]


class PackedFile(NamedTuple):
    package: str
    path: str
    checksum: str


@functools.cache
def _read(file: PackedFile) -> bytes:
    data = pkgutil.get_data(file.package, file.path) or b""
    if hashlib.sha256(data).hexdigest() != file.checksum:
        raise DeviceError(f"{file.path} does not match its checksum: install {file.package} again")
    return data


class PackedPlanner(NamedTuple):
    printed: PrintedPlanner
    cubin: PackedFile
    ptx: PackedFile | None = None  # None where only one chip could run it


class PackedArch(NamedTuple):
    """One variant, as it was built for one architecture."""

    number: int
    suffix: str
    default: PackedPlanner
    tuned: Sequence[TunedChoice[PackedPlanner]]


def planner_for(name: str, arches: Sequence[PackedArch], card: Card | None) -> PlanFunction:
    """Return the planner of recipe `name` for `card`. `arches` has the latest first."""
    assert card, "a wheel has no CPU device"
    native = [arch for arch in arches if cubin_runs_on(arch.number, arch.suffix, card.arch)]
    usable = native or [arch for arch in arches if not arch.suffix and arch.number <= card.arch]
    if not usable:
        packed = ", ".join(f"sm_{arch.number}{arch.suffix}" for arch in arches)
        raise DeviceError(f"{card.name} is sm_{card.arch}, and `{name}` was packed for {packed}")

    def plan_function(planner: PackedPlanner) -> PlanFunction:
        file = planner.cubin if native else planner.ptx
        return planner.printed(card, functools.partial(_read, file))

    return planning_with_lock(usable[0].tuned, usable[0].default, card, plan_function)


class Kernels(dict[tuple[object, ...], Kernel]):
    """A package's kernels, by a recipe's name and then a value for each of its variants.

    None in place of a value leaves that variant to follow the arrays.
    """

    def __init__(self, signatures: Sequence[Signature]) -> None:
        self._signatures = signatures

    def __missing__(self, key: tuple[object, ...]) -> Kernel:
        name, *asked = key

        def is_asked(signature: Signature) -> bool:
            pairs = zip(asked, signature.variants.values(), strict=True)
            return all(wanted is None or wanted == value for wanted, value in pairs)

        variants = [signature for signature in self._signatures if signature.name == name]
        matching = list(filter(is_asked, variants))
        if not matching:
            choices = ", ".join(str(dict(signature.variants)) for signature in variants)
            raise ArgumentError(f"{name}: that variant is not in the package, which has {choices}")
        return self.setdefault(key, Kernel(matching))

    def find(self, name: str, variants: Mapping[str, object]) -> Kernel:
        known = {signature.name: signature.variants for signature in self._signatures}
        if name not in known:
            raise ArgumentError(f"the package has no `{name}`; it has {', '.join(known)}")
        if unknown := variants.keys() - known[name]:
            raise ArgumentError(f"{name}: it has no variant `{min(unknown)}`")
        return self[(name, *map(variants.get, known[name]))]
