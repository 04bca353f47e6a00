"""`kbuild.load`: a recipe as a Python function."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import kbuild
from kbuild.base import shipped
from kbuild.base.errors import CannotRun, UsageError, suggest
from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.deliver.loaded_recipe import LoadedRecipe
from kbuild.deliver.shape_log import ShapeLog
from kbuild.hardware.detect import gpu_present
from kbuild.hardware.target import Arch, Target, find_card
from kbuild.plan.lock.entries import is_shipped
from kbuild.plan.selection import select
from kbuild.recipe.cases import parse_settings, settable, show
from kbuild.recipe.expr import Value
from kbuild.runtime import driver
from kbuild.runtime.errors import DeviceError
from kbuild.runtime.kernel import Kernel

_RECORD_SHAPES = "record_shapes"


def _spelled(value: object) -> str:
    return value.__name__ if isinstance(value, type) else show(value)  # such as numpy.float32


def _load_shipped(file_name: str, /, **options: Any) -> Kernel:
    return load(shipped.RECIPES / file_name, **options)


def load(
    recipe: str | os.PathLike[str],
    /,
    *,
    device: str = "auto",
    arch: str | None = None,
    target: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    **choices: object,
) -> Kernel:
    """Return a recipe, given by name or by path, as a function of arrays.

    `choices` sets variants and params. A variant that is a dtype otherwise follows the arrays.
    `device` is "auto", "cpu", "cuda" or "cuda:N". `target` is the CPU device's card.
    `record_shapes` is a file to which each new shape is added, for `kbuild tune --shapes`.
    """
    log_path: object = os.environ.get("KBUILD_RECORD_SHAPES")
    if _RECORD_SHAPES in choices and not _has_name(recipe, _RECORD_SHAPES):
        log_path = choices.pop(_RECORD_SHAPES)
    log = ShapeLog(log_path) if log_path else None
    return _load(recipe, log, device, arch, target, cache_dir, choices)


def _has_name(recipe: str | os.PathLike[str], name: str) -> bool:
    """A recipe's own variant or param comes before a keyword that `load` gained later."""
    return any(name in settable(each) for each in select([os.fspath(recipe)], {}).recipes)


def _load(
    recipe: str | os.PathLike[str],
    log: ShapeLog | None,
    device: str,
    arch: str | None,
    target: str | None,
    cache_dir: str | os.PathLike[str] | None,
    choices: Mapping[str, object],
) -> Kernel:
    place = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", str(device))
    if not place:
        raise UsageError(f"unknown device `{device}`", hint="choose auto, cpu, cuda or cuda:N")
    on_cpu = place[0] == "cpu" or (place[0] == "auto" and not gpu_present())
    ordinal = int(place[1]) if place[1] else None
    spelled = {name: _spelled(value) for name, value in choices.items()}
    settings = parse_settings(f"{name}={value}" for name, value in spelled.items())
    arches = [Arch.parse(arch)] if arch else []
    card = find_card(target) if target else None
    selection = select([os.fspath(recipe)], settings, arches, card if on_cpu else None)
    if selection.errors:
        raise selection.errors[0]
    if len(selection.recipes) != 1:
        raise UsageError(f"`{recipe}` holds {len(selection.recipes)} recipes", hint="name one")
    store = Cache.choose(Path(cache_dir) if cache_dir else None, selection.recipes[0].project)
    options: dict[str, Any] = {"device": device, "arch": arch, "target": target}
    options["cache_dir"] = os.path.abspath(cache_dir) if cache_dir else None

    def load_other(path: Path, /, **variants: Value) -> Kernel:
        return _load(path, log, choices=variants, **options)

    loaded = LoadedRecipe(selection, Builder(lambda config: store), load_other, log)
    known = [*loaded.recipe.variants, *loaded.recipe.params, *loaded.recipe.knobs]
    for name in choices:
        if name not in known:
            hint = f"pass it in the call; or {suggest(name, known) or 'leave it out'}"
            raise UsageError(f"`{name}` is not a variant or a param", hint=hint)
    if on_cpu:
        chosen = selection.arches_to_build(loaded.recipe)[0]
    else:
        chosen = selection.arch_to_run(loaded.recipe, _describe_gpu(ordinal))
    configs = selection.configs(loaded.recipe, [chosen])
    key = loaded.first_key(configs[0])
    recipes = [each for each in (loaded.recipe, loaded.backward) if each]
    texts = [file.text for each in recipes for file in (each.where, *each.bases)]
    described = repr((kbuild.__version__, key, texts, spelled, on_cpu, ordinal))
    path = loaded.recipe.path
    if is_shipped(loaded.recipe):  # a pickle must not depend on where kbuild is installed
        load_again = partial(_load_shipped, path.name, **options, **spelled)
    else:
        load_again = partial(load, str(path), **options, **spelled)
    identity = hashlib.sha256(described.encode()).hexdigest()
    return Kernel(list(map(loaded.signature, configs)), identity, load_again, ordinal, on_cpu)


def _describe_gpu(ordinal: int | None) -> Target:
    try:
        return Target.of(driver.describe(driver.current_ordinal() if ordinal is None else ordinal))
    except DeviceError as error:
        raise CannotRun(str(error), hint='see `kbuild doctor`, or pass device="cpu"') from None
