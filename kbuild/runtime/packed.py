"""What a wheel needs besides the rest of the runtime: its images, planners and kernels."""

from __future__ import annotations

import functools
import hashlib
import itertools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from . import driver
from .card import Card, cubin_runs_on
from .choice import CostFunction, TunedChoice, planning_with_lock, planning_with_rule
from .errors import ArgumentError, DeviceError
from .kernel import Kernel
from .signature import PlanFunction, Signature

# A printed planner takes the card and what reads the image, and returns the function that plans.
PrintedPlanner = Callable[[Card, Callable[[], bytes]], PlanFunction]


class PackedFile(NamedTuple):
    package: str
    path: str
    checksum: str
    needs: int  # the CUDA version that the driver must support


@functools.cache
def _read(file: PackedFile) -> bytes:
    driver.require_version(file.needs, file.package)
    data = pkgutil.get_data(file.package, file.path) or b""
    if hashlib.sha256(data).hexdigest() != file.checksum:
        raise DeviceError(f"{file.path} does not match its checksum: install {file.package} again")
    return data


class PackedPlanner(NamedTuple):
    printed: PrintedPlanner
    cubin: PackedFile
    ptx: PackedFile | None = None  # None where only one chip could run it


class PackedRule(NamedTuple):
    printed: Callable[[Card], CostFunction]
    choices: tuple[PackedPlanner, ...]


class PackedArch(NamedTuple):
    """One variant, as it was built for one architecture."""

    number: int
    suffix: str
    default: PackedPlanner
    tuned: Sequence[TunedChoice[PackedPlanner | PackedRule]]


def planner_for(name: str, arches: Sequence[PackedArch], card: Card | None) -> PlanFunction:
    """Return the planner of recipe `name` for `card`. `arches` has the latest first."""
    assert card, "a wheel has no CPU device"
    native = [arch for arch in arches if cubin_runs_on(arch.number, arch.suffix, card.arch)]
    usable = native or [arch for arch in arches if not arch.suffix and arch.number <= card.arch]
    if not usable:
        packed = ", ".join(f"sm_{arch.number}{arch.suffix}" for arch in arches)
        raise DeviceError(f"{card.name} is sm_{card.arch}, and `{name}` was packed for {packed}")

    def plan_function(planner: PackedPlanner | PackedRule) -> PlanFunction:
        if isinstance(planner, PackedRule):
            choices = [plan_function(choice) for choice in planner.choices]
            return planning_with_rule(planner.printed(card), choices)
        file = planner.cubin if native else planner.ptx
        return planner.printed(card, functools.partial(_read, file))

    return planning_with_lock(usable[0].tuned, usable[0].default, card, plan_function)


class Package:
    """A package's kernels."""

    def __init__(
        self,
        signatures: Sequence[Signature],
        backwards: Mapping[str, str],
        digest: str,
        load: Callable[..., Kernel],
    ) -> None:
        """`backwards` names each recipe's backward. `load` is the package's own function."""
        self._signatures = signatures
        # A key is a recipe's name and then a value for each of its variants. None in place of a
        # value leaves that variant to follow the arrays. Dynamo can trace a lookup in a plain dict.
        self.kernels: dict[tuple[object, ...], Kernel] = {}
        matching: dict[tuple[object, ...], list[Signature]] = {}
        for signature in signatures:
            if backward := backwards.get(signature.name):
                find = functools.partial(self._backward, backward, signature.variants)
                signature = signature._replace(backward=functools.cache(find))
            choices = ((value, None) for value in signature.variants.values())
            for asked in itertools.product(*choices):
                matching.setdefault((signature.name, *asked), []).append(signature)
        for key, own in matching.items():
            name, *values = key
            variants = dict(zip(own[0].variants, values, strict=True))
            load_again = functools.partial(load, name, **variants)
            self.kernels[key] = Kernel(own, repr((digest, key)), load_again)

    def refuse(self, name: str) -> NoReturn:
        variants = (each.variants for each in self._signatures if each.name == name)
        choices = ", ".join(str(dict(each)) for each in variants)
        raise ArgumentError(f"{name}: that variant is not in the package, which has {choices}")

    def find(self, name: str, variants: Mapping[str, object]) -> Kernel:
        known = {signature.name: signature.variants for signature in self._signatures}
        if name not in known:
            raise ArgumentError(f"the package has no `{name}`; it has {', '.join(known)}")
        if unknown := variants.keys() - known[name]:
            raise ArgumentError(f"{name}: it has no variant `{min(unknown)}`")
        return self.kernels.get((name, *map(variants.get, known[name]))) or self.refuse(name)

    def _backward(self, name: str, variants: Mapping[str, object]) -> Kernel:
        own = next(each.variants for each in self._signatures if each.name == name)
        return self.find(name, {key: value for key, value in variants.items() if key in own})
