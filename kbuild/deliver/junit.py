"""`verify`'s results as JUnit XML."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from kbuild.base.errors import KbuildError, first_line
from kbuild.measure.verify.result import VerifyResult
from kbuild.recipe.cases import describe

# A case that could not run makes the command exit 3, so here it is an error, not a quiet skip.
_ELEMENTS = {"fail": "failure", "not_run": "error"}
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class _TestCase:
    suite: str
    name: str
    status: str
    message: str


def write_junit(
    path: Path, results: Sequence[VerifyResult], load_errors: Sequence[KbuildError]
) -> None:
    """Write a suite for each recipe, and one named "kbuild" for recipes that did not load."""
    has_several_devices = len({result.device_name for result in results}) > 1
    cases = [_test_case(result, has_several_devices) for result in results]
    for error in load_errors:
        cases.append(_TestCase("kbuild", str(error.where or "usage"), "not_run", str(error)))

    root = ElementTree.Element("testsuites", name="kbuild verify")
    for name, group in itertools.groupby(cases, lambda case: case.suite):
        suite = ElementTree.SubElement(root, "testsuite", name=_escape(name))
        suite.extend([_element(case) for case in group])
    for element in (root, *root):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(attribute, str(len(list(element.iter(tag)))))
    ElementTree.indent(root)
    path.parent.mkdir(parents=True, exist_ok=True)
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def _test_case(result: VerifyResult, names_device: bool) -> _TestCase:
    config = result.config
    words = [describe({**config.variants, **config.params}), config.arch, describe(result.case)]
    if names_device:
        words.append(f"on {result.device_name}")
    name = " ".join(filter(None, words)) or config.recipe
    return _TestCase(config.recipe, name, result.status, result.message)


def _element(case: _TestCase) -> ElementTree.Element:
    element = ElementTree.Element(
        "testcase", classname=_escape(case.suite), name=_escape(case.name)
    )
    if tag := _ELEMENTS.get(case.status):
        summary = _escape(first_line(case.message))
        problem = ElementTree.SubElement(element, tag, type=case.status, message=summary)
        problem.text = _escape(case.message)
    return element


def _escape(text: str) -> str:
    """Write the characters that XML cannot hold as Python's escapes."""
    return _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], text)
