"""The README and the manual: their Python samples run, and their links lead somewhere."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

import evt
from evt.backend.emit.render import render
from evt.compiler import stages
from evt.compiler.options import Options
from tests.api import host_device, host_driver

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def read(page):
    return page.read_text("utf-8")


def samples(page):
    """A block that imports evt starts a sample. Any other continues the one before."""
    text, blocks = read(page), []
    for match in FENCED.finditer(text):
        if match[1] == "python":
            line = text.count("\n", 0, match.start(2))
            earlier = [] if re.search(r"^import evt\b", match[2], re.MULTILINE) else blocks
            blocks = [*earlier, "\n" * line + match[2]]  # Tracebacks give the page's own lines.
            yield pytest.param(page, blocks, id=f"{page.name}:{line}")


def stand_in_for_the_device(monkeypatch):
    """As in the tests of calls, but kernels keep their sources, which samples may read."""
    host_device.install(monkeypatch)
    host_driver.install(monkeypatch)
    plans = {}

    def render_and_remember(plan):
        sources = render(plan)
        plans[sources.source] = plan
        return sources

    monkeypatch.setattr(stages, "render", render_and_remember)
    monkeypatch.setattr(stages, "build", lambda sources, _: plans[sources.source])


@pytest.mark.parametrize(("page", "blocks"), [x for page in PAGES for x in samples(page)])
def test_the_sample_runs(page, blocks, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EVT_CACHE_DIR", str(tmp_path / "cache"))
    if any('"cuda"' in block for block in blocks):
        pytest.importorskip("torch").manual_seed(0)
        stand_in_for_the_device(monkeypatch)
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(compile(block.replace('"cuda"', '"cpu"'), page, "exec"), namespace)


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
        ("options.md", [field.name for field in fields(Options)]),
        ("targets.md", [field.name for field in fields(evt.Config)]),
        ("recipes.md", evt.recipes.__all__),
    ],
)
def test_the_reference_is_complete(page, names):
    text = read(ROOT / "docs" / page)
    assert [name for name in names if f"`{name}`" not in text] == []
