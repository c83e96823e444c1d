"""What the manual's sentences point at exists."""

import re
import shlex

import pytest
import typer.main

from fastcore_at.cli import app
from tests.docs.pages import PAGES, ROOT, prose

each_page = pytest.mark.parametrize("page", PAGES)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = ((ROOT / page).parent / file if file else ROOT / page).resolve()
        assert target.exists(), file
        assert not anchor or anchor in anchors(str(target.relative_to(ROOT))), (file, anchor)


@each_page
def test_named_source_files_exist(page):
    for name in re.findall(r"`([\w/]*\w/\w+\.py)", prose(page)):
        assert any(
            (base / name).exists()
            for base in (ROOT, ROOT / "fastcore_at", ROOT / "kernels", ROOT / "fastcore_at/engine")
        ), name


@each_page
def test_commands_in_sentences_have_such_options(page):
    commands = typer.main.get_command(app).commands
    for line in re.findall(r"`fastcore-at ([a-z][^`]*)`", prose(page)):
        name, *words = shlex.split(line)
        options = {option for parameter in commands[name].params for option in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= options, line


def test_named_tests_exist():
    written = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    named = {name for page in PAGES for name in re.findall(r"`(test_\w+_\w+)`", prose(page))}
    assert named and not {name for name in named if f"def {name}(" not in written}


def test_the_readme_leads_to_every_page():
    assert set(re.findall(r"\((docs/[\w-]+\.md)", PAGES["README.md"])) == PAGES.keys() - {"README.md"}
