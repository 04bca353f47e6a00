"""Build a kernel's drafts and run them on the CPU device, to learn what the text does not say."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

from kbuild.base.errors import CheckFailed, KbuildError
from kbuild.build.builder import Builder
from kbuild.build.ptx.parser import parse_ptx
from kbuild.deliver.adopt import cases
from kbuild.deliver.adopt.accesses import Access, find_accesses
from kbuild.deliver.adopt.building import build_with_remedies
from kbuild.deliver.adopt.draft import Draft
from kbuild.deliver.adopt.recipe_text import recipe_text, toml
from kbuild.deliver.adopt.runner import DraftRunner
from kbuild.deliver.adopt.search import best_measurements
from kbuild.deliver.adopt.sizing import assume_roles, guess_the_rest, settle
from kbuild.device.worker import DeviceWorker
from kbuild.recipe.model import Project


def best_draft(
    drafts: Iterator[Draft], project: Project, builder: Builder, worker: DeviceWorker
) -> Draft:
    """Return the first of a kernel's drafts that runs and leaves no guess, or else the first."""
    with tempfile.TemporaryDirectory(prefix="kbuild-init-") as folder:
        runner = DraftRunner(project, builder, worker, Path(folder).resolve())
        draft = next(drafts)
        texts = {recipe_text(draft, runner.folder)}
        best = _complete(draft, runner)
        for draft in () if _is_complete(best) or best.trial == "not_built" else drafts:
            text = recipe_text(draft, runner.folder)
            # A fault may be a bug in the host's launch, which another launch would only hide.
            if text in texts or (best.trial == "fault" and draft.guessed_launch):
                continue
            texts.add(text)
            if _is_complete(other := _complete(draft, runner)):
                if best.trial == "fault":
                    fault = best.problem.splitlines()[1]
                    other.notes.append(f"with the sizes that its callers pass, it faults: {fault}")
                best = other
                break
        if best.trial != "not_built":
            _try_other_variants(best, runner)
        return best


def _is_complete(draft: Draft) -> bool:
    return draft.trial == "ran" and not draft.all_guesses()


def _complete(draft: Draft, runner: DraftRunner) -> Draft:
    """Return the draft with its roles, sizes and cases, and with how its trial went."""
    try:
        draft.trial = "not_built"
        draft = build_with_remedies(draft, runner)
        draft.trial = "not_run"
        _fit_guessed_block(draft, runner.built.artifact.kernels[0].max_threads)
        accesses = _accesses(draft, runner)
        assume_roles(draft, accesses)
        seen = best_measurements(draft, accesses, runner)
        draft = settle(seen)
        guess_the_rest(draft)
        cases.make_cases_run(draft, accesses, runner)
        cases.confirm_launch(draft, runner)
        cases.choose_bench(draft, runner)
        runner.load(draft)  # with its cases
        draft.trial = "ran"
    except KbuildError as error:
        if draft.trial == "not_run" and isinstance(error, CheckFailed):
            draft.trial = "fault"
        draft.problem = _describe(error, draft.trial, runner.folder)
        guess_the_rest(draft)
    return draft


def _describe(error: KbuildError, trial: str, folder: Path) -> str:
    what = {"not_built": "it does not build", "fault": "it faults on the CPU device"}
    # A place in the temporary recipe would mean nothing to the user.
    is_temporary = error.where and error.where.path and error.where.path.parent == folder
    lines = (error.message if is_temporary else str(error)).replace(f"{folder}/", "").splitlines()
    return "\n".join([f"{what.get(trial, 'it could not be run')}:", *lines[:12]])


def _fit_guessed_block(draft: Draft, most_threads: int) -> None:
    """A kernel with `__launch_bounds__` is probably written for that many threads."""
    first, *others = draft.launch["block"]
    if most_threads and "block" in draft.guessed_launch and first in draft.lets and not others:
        draft.lets[first] = str(most_threads)


def _accesses(draft: Draft, runner: DraftRunner) -> dict[str, Access]:
    artifact = runner.built.artifact
    pointers = {}
    for buffer in draft.buffers:
        if buffer.place:
            position, member = buffer.place
            offset = artifact.layout(f"0:{position}", member).offset if member else 0
            pointers[position, offset] = buffer.name
    return find_accesses(parse_ptx(artifact.ptx), artifact.kernels[0].symbol, pointers)


def _try_other_variants(draft: Draft, runner: DraftRunner) -> None:
    """Leave out each value of a variant that does not work as the first one does."""
    others = [(name, each) for name, values in draft.variants.items() for each in values[1:]]
    builds = runner.builder.build([runner.config(draft, {name: each}) for name, each in others])
    for (name, value), build in zip(others, builds, strict=True):
        try:
            built = build.need()
            for numbers in draft.cases if draft.trial == "ran" else ():
                case = {each: numbers[each] for each in draft.inputs}
                runner.worker.call(cases.run, runner.bind(build.config, built, case))
        except KbuildError as error:
            draft.variants[name].remove(value)
            reason = "it does not build" if build.error else error.message.splitlines()[0]
            draft.notes.append(f"{name} = {toml(value)} is left out: {reason}")
