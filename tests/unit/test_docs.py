"""The manual's links resolve, and its generated pages match their source."""

import importlib.util
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import click
import pytest
from markdown_it import MarkdownIt
from prometheus_client.metrics import MetricWrapperBase

from voxmesh.core import metrics as voxmesh_metrics

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
MARKDOWN = MarkdownIt().enable("table")


@pytest.fixture(scope="module")
def generate():
    spec = importlib.util.spec_from_file_location("generate", ROOT / "docs/generate.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    tokens = MARKDOWN.parse(page.read_text())
    headings = [tokens[index + 1] for index, token in enumerate(tokens) if token.type == "heading_open"]
    titles = ["".join(child.content for child in heading.children) for heading in headings]
    slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    return {f"{slug}-{repeats}" if (repeats := slugs[:index].count(slug)) else slug for index, slug in enumerate(slugs)}


def relative_links(page):
    """Each link to a file, as written, with that file and the anchor in it."""
    children = [child for token in MARKDOWN.parse(page.read_text()) for child in token.children or ()]
    for link in filter(None, (child.attrs.get("href") or child.attrs.get("src") for child in children)):
        url = urlsplit(link)
        if not url.scheme:
            yield link, (page.parent / unquote(url.path)).resolve() if url.path else page, unquote(url.fragment)


def broken_links(page):
    return [
        link
        for link, target, anchor in relative_links(page)
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# Qwen3.5 and `--flags`\n\n```sh\n# comment\n```\n\n"
        "[a](#qwen35-and---flags) [b](page.md#comment) ![c](gone.png) [d](https://example.com/gone.md)\n"
    )
    assert broken_links(page) == ["page.md#comment", "gone.png"]


def test_the_readme_links_to_every_page():
    linked = {target for _, target, _ in relative_links(ROOT / "README.md")}
    unlisted = [page.name for page in PAGES if page not in linked and page.name != "README.md"]
    assert unlisted == [], "add a row to the table of pages in README.md"


def test_the_options_page_is_current(generate):
    assert (ROOT / "docs/options.md").read_text() == generate.options_page(), "run `python docs/generate.py`"


def test_the_chart_values_page_is_current(generate):
    page = generate.values_page(generate.VALUES.read_text())
    assert (ROOT / "docs/chart-values.md").read_text() == page, "run `python docs/generate.py`"


def test_an_option_needs_a_description(generate):
    command = click.Command("run", help="Run it.", params=[click.Option(["--pace"], type=click.Choice(["fast"]))])
    with pytest.raises(ValueError, match="`--pace` has no description"):
        list(generate.command_section("run", command))


def test_a_chart_value_is_described_by_its_own_comments(generate):
    values = "# Both ports.\ntls:\n  # A Secret\n  # of yours.\n  secret: a\n  key: b # Its entry.\n  labels: {}\n"
    assert generate.values_page(values).splitlines()[-4:] == [
        "| **`tls`** |  | Both ports. |",
        '| `tls.secret` | `"a"` | A Secret of yours. |',
        '| `tls.key` | `"b"` | Its entry. |',
        "| `tls.labels` | `{}` |  |",
    ]


def test_the_operations_page_lists_every_metric():
    metrics = [metric for metric in vars(voxmesh_metrics).values() if isinstance(metric, MetricWrapperBase)]
    families = [family for metric in metrics for family in metric.describe()]
    names = {family.name.removeprefix("voxmesh_") + "_total" * (family.type == "counter") for family in families}
    table = (ROOT / "docs/operations.md").read_text().partition("| Name, after `voxmesh_` |")[2].partition("\n\n")[0]
    listed = {name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert listed == names
