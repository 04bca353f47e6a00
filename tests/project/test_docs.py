import re

import pytest
import tomli
from conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = [
    text for page in PAGES for text in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)
]
TEMPLATES = re.findall(
    r"```jinja\n// (\S+)\n(.*?)```", (ROOT / "docs/templates.md").read_text(), re.DOTALL
)


@pytest.mark.parametrize("recipe", RECIPES, ids=range(len(RECIPES)))
def test_the_recipes_shown_pass(box, recipe):
    box.examples()
    for name, text in TEMPLATES:
        box.write(name, text)
    box.write("shown.toml", recipe)
    command = ["colocate"] if "[[run]]" in recipe else ["verify", "--no-edges"]
    outcome = box.run(*command, "shown.toml", "--device", "cpu")
    assert outcome.code == 0, outcome.out + outcome.err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(
        r"```.*?```", "", page.read_text(), flags=re.DOTALL
    )  # a lambda looks like a link
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / file if file else page
        assert path.is_file()
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
        ]


def test_the_architecture_page_lists_the_packages_in_the_order_of_the_import_contract():
    page = (ROOT / "docs/architecture.md").read_text()
    listed = re.findall(r"^(\w+)/ ", page, re.MULTILINE)
    contracts = tomli.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    assert listed == contracts["contracts"][0]["layers"][::-1]
    assert set(listed) == {path.parent.name for path in ROOT.glob("kbuild/*/__init__.py")}


def test_the_architecture_page_names_files_that_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`(\w+/[\w/.]*)`", page)
    assert paths
    for path in paths:
        assert (ROOT / path).exists() or (ROOT / "kbuild" / path).exists(), path
