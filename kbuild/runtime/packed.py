"""A package's choice among its planners: by architecture, card and shape, as the lock has it."""

from __future__ import annotations

import functools
import hashlib
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kbuild.runtime.choice import SPLIT_REACH, card_gap, ratios
from kbuild.runtime.kernel import Kernel
from kbuild.runtime.work import ArgumentError, Card, DeviceError, Signature, Values, Work

Planner = Callable[[Values, bool], Work]  # told whether the card runs the cubin, or needs the PTX


class Tuned(NamedTuple):
    card: tuple[str, int, int]
    arch: int
    sizes: Mapping[str, int]
    near: Planner
    far: Planner  # without the tuned schedule


class Built(NamedTuple):
    """One variant for one architecture."""

    arch: int
    suffix: str
    default: Planner
    tuned: Sequence[Tuned]

    def is_native(self, chip: int) -> bool:
        is_family = self.arch // 10 == chip // 10 and self.arch <= chip
        return self.arch == chip if self.suffix == "a" else is_family


@functools.cache
def image(package: str, file: str, checksum: str) -> bytes:
    data = pkgutil.get_data(package, file) or b""
    if hashlib.sha256(data).hexdigest() != checksum:
        raise DeviceError(f"{file} does not match its checksum: install {package} again")
    return data


def plan(name: str, builds: Sequence[Built], values: Values, card: Card | None) -> Work:
    """`builds` has the latest architecture first."""
    assert card
    native = [each for each in builds if each.is_native(card.arch)]
    usable = native or [each for each in builds if not each.suffix and each.arch <= card.arch]
    if not usable:
        arches = ", ".join(f"sm_{each.arch}{each.suffix}" for each in builds)
        raise DeviceError(f"{card.name} is sm_{card.arch}, and `{name}` was packed for {arches}")
    own = card.name, card.limits["sms"], card.limits["l2_bytes"]
    tuned = [each for each in usable[0].tuned if each.arch == card.arch]
    nearest = min((each.card for each in tuned), key=lambda c: card_gap(c, own), default=None)
    gaps = [(ratios(each.sizes, values), each) for each in tuned if each.card == nearest]
    gaps.sort(key=lambda pair: math.prod(pair[0]))
    planners = [e.near if max(gap, default=1) <= SPLIT_REACH else e.far for gap, e in gaps]
    known = {**values, **{f"target.{key}": n for key, n in card.limits.items()}}
    for planner in (*planners, usable[0].default):
        try:
            return planner({**known, "target.arch": card.arch}, bool(native))
        except (ArithmeticError, ValueError, TypeError) as error:
            problem = str(error)
    raise ArgumentError(problem)


class Kernels(dict[tuple[object, ...], Kernel]):
    """By a recipe's name and a value for each of its variants, where None leaves one open."""

    def __init__(self, signatures: Sequence[Signature]) -> None:
        self._signatures = signatures

    def __missing__(self, key: tuple[object, ...]) -> Kernel:
        name, *asked = key
        own = [each for each in self._signatures if each.name == name]
        found = [
            each
            for each in own
            if all(a in (None, v) for a, v in zip(asked, each.variants.values(), strict=True))
        ]
        if not found:
            choices = ", ".join(str(dict(each.variants)) for each in own)
            raise ArgumentError(f"{name}: that variant is not in the package, which has {choices}")
        return self.setdefault(key, Kernel(found))

    def find(self, name: str, variants: Mapping[str, object]) -> Kernel:
        known = {each.name: each.variants for each in self._signatures}
        if name not in known:
            raise ArgumentError(f"the package has no `{name}`, but {', '.join(known)}")
        if unknown := variants.keys() - known[name]:
            raise ArgumentError(f"{name}: it has no variant `{min(unknown)}`")
        return self[(name, *map(variants.get, known[name]))]
