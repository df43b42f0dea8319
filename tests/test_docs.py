"""The README and the manual: their Python samples run, and their links lead somewhere."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

import evt
from evt.api.options import as_given
from evt.compiler.options import Options
from tests import traced_names
from tests.manual import run_sample, samples
from tests.released.surface import FENCED, blocks

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


def read(page):
    return page.read_text("utf-8")


@pytest.mark.parametrize(("page", "sample"), list(samples(blocks(ROOT, "python"))))
def test_the_sample_runs(page, sample, monkeypatch, tmp_path):
    run_sample(ROOT / page, sample, monkeypatch, tmp_path)


def prose(page):
    return FENCED.sub("", read(page))


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    assert {ROOT / path for path, _ in links(README)} >= set(PAGES[1:])


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("arguments.md", list(as_given(Options()))),
        ("targets.md", [field.name for field in fields(evt.Config)]),
        ("recipes.md", evt.recipes.__all__),
    ],
)
def test_the_reference_is_complete(page, names):
    text = read(ROOT / "docs" / page)
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_table_of_what_traces_is_current(request):
    page, table = ROOT / "docs" / "operations.md", traced_names.table()
    if request.config.getoption("--update-golden"):
        page.write_bytes(traced_names.TABLE.sub(table, read(page)).encode())
    assert traced_names.TABLE.findall(read(page)) == [table], "pass --update-golden"
