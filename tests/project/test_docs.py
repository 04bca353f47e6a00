import re
import shlex

import jsonschema
import pytest
import tomli
from conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def found(pattern):
    return [each for page in PAGES for each in re.findall(pattern, page.read_text(), re.DOTALL)]


# A `toml` block is a whole recipe or scenario, and an `ini` block is a part of a recipe or project.
# A comment above such a part may name a recipe with which it is whole.
RECIPES = found(r"```toml\n(.*?)```")
FRAGMENTS = found(r"(?:<!-- tested on top of (\S+) -->\n)?```ini\n(.*?)```")
SOURCES = dict(found(r"```(?:jinja|cpp)\n// (\S+\.cu(?:\.j2)?)\n(.*?)```"))


def write_sources(box):
    box.examples()
    for name, text in SOURCES.items():
        box.write(name, text)


@pytest.mark.parametrize("recipe", RECIPES, ids=range(len(RECIPES)))
def test_the_recipes_shown_pass(box, recipe):
    write_sources(box)
    box.write("shown.toml", recipe)
    command = ["colocate"] if "[[run]]" in recipe else ["verify", "--no-edges"]
    outcome = box.run(*command, "shown.toml", "--device", "cpu")
    assert outcome.code == 0, outcome.out + outcome.err


def test_parts_of_recipes_and_projects_follow_the_schemas(box):
    recipe = jsonschema.Draft7Validator(box.run("schema").json)
    project = jsonschema.Draft7Validator(box.run("schema", "--project").json)
    assert FRAGMENTS
    for _, text in FRAGMENTS:
        keys = tomli.loads(text)
        assert recipe.is_valid({"extends": "base.toml", **keys}) or project.is_valid(keys), text


def test_parts_of_recipes_can_be_planned_on_top_of_their_bases(box):
    write_sources(box)
    recipes = [f'extends = "{base}"\n{text}' for base, text in FRAGMENTS if base]
    recipes += [text for _, text in FRAGMENTS if text.startswith("extends")]
    assert len(recipes) > 10
    for recipe in recipes:
        box.write("shown.toml", recipe)
        outcome = box.run("plan", "shown.toml")
        assert outcome.code == 0, recipe + outcome.err


def test_the_commands_shown_have_those_options(box):
    scripts = "".join(found(r"```sh\n(.*?)```")) + "".join(found(r"\n\$ ([^\n]*\n)"))
    lines = set(re.findall(r"^kbuild ([^>&|;\n]*)", scripts, re.MULTILINE))
    assert len(lines) > 30
    for line in lines:
        # The parser refuses an unknown option before it shows the help.
        assert box.run(*shlex.split(line, comments=True), "--help").code == 0, line
    assert box.run("verify", "--no-such-option", "--help").code == 2


def test_the_cpu_device_reports_the_missing_barrier_as_shown(box):
    box.write("reverse.cu", "// reverse.cu\n" + SOURCES["reverse.cu"])
    recipe = """
        source = "reverse.cu"
        args = ["x: f32[128]", "y: out f32[128]"]
        launch = { grid = 1, block = 128 }
        reference = { y = "x[::-1]" }
        cases = [{}]
    """
    box.write("reverse.toml", recipe)
    ((command, shown),) = found(r"\$ kbuild (verify reverse.toml[^\n]*)\n(.*?)```")
    outcome = box.run(*command.split())
    assert outcome.code == 1
    assert " ".join(shown.split()) in " ".join(outcome.out.split())


def test_the_index_lists_every_page():
    listed = re.findall(r"\]\(([\w-]+\.md)\)", (ROOT / "docs/README.md").read_text())
    assert {"README.md", *listed} == {page.name for page in PAGES}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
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
