"""`verify`'s results as JUnit XML."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from kbuild.base.errors import KbuildError
from kbuild.recipe.cases import describe

# A case that could not run makes the command exit 3, so here it is an error, not a quiet skip.
_ELEMENTS = {"fail": "failure", "not_run": "error"}


def _legal(text: str) -> str:
    """`text` with the characters that XML cannot hold written as escapes."""
    return re.sub(
        "[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", lambda m: ascii(m[0])[1:-1], text
    )


def write_junit(
    path: Path, results: Sequence[dict[str, Any]], unloaded: Sequence[KbuildError]
) -> None:
    has_several = len({result["device_name"] for result in results}) > 1

    def name_of(r: dict[str, Any]) -> str:
        words = describe({**r["variants"], **r["params"]}), r["arch"], describe(r["case"])
        return " ".join(filter(None, (*words, f"on {r['device_name']}" * has_several)))

    cases = [(r["recipe"], name_of(r), r["status"], r["message"]) for r in results]
    cases += [("kbuild", str(error.where or "usage"), "not_run", str(error)) for error in unloaded]
    root = ElementTree.Element("testsuites", name="kbuild verify")
    for recipe, group in itertools.groupby(cases, lambda case: case[0]):
        suite = ElementTree.SubElement(root, "testsuite", name=_legal(recipe))
        for _, name, status, message in group:
            case = ElementTree.SubElement(
                suite, "testcase", classname=_legal(recipe), name=_legal(name or recipe)
            )
            if status in _ELEMENTS:
                summary = _legal(message.partition("\n")[0])
                ElementTree.SubElement(
                    case, _ELEMENTS[status], type=status, message=summary
                ).text = _legal(message)
    for element in (root, *root):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(attribute, str(len(list(element.iter(tag)))))
    ElementTree.indent(root)
    path.parent.mkdir(parents=True, exist_ok=True)
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
