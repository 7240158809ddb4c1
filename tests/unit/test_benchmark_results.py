"""A benchmark's tables reach docs/benchmarks.md, and the plots show what the page's tables say."""

import pytest

import publish
from harness import plots, results
from harness.results import Result

LOAD_OUTPUT = """\
a reply plays for 14.0 s

| Listeners | Requests | Failed | Gaps | First audio, p50, s | First audio, p95, s | Served |
|---|---|---|---|---|---|---|
| 8 | 50 | 0 | 0 | 0.10 | 0.20 | yes |
| 64 | 1,000 | 250 | 10 | 0.90 | 3.00 | no |
"""


@pytest.fixture
def page(tmp_path, monkeypatch):
    copy = tmp_path / "benchmarks.md"
    copy.write_text(results.PAGE.read_text())
    monkeypatch.setattr(results, "PAGE", copy)
    return copy


def test_every_result_on_the_page_can_be_read():
    names = results.result_names()
    assert len(set(names)) == results.PAGE.read_text().count("\n<!-- result ")
    assert all(Result.load(name).rows() for name in names)


def test_a_result_replaces_its_own_tables_and_nothing_else(page):
    head, _, rest = page.read_text().partition("<!-- result load -->\n")
    tail = rest.partition("<!-- end -->")[2]
    Result("serving.capacity --listeners 8 64", "Zen 4", LOAD_OUTPUT).save("load")
    table = LOAD_OUTPUT.partition("\n\n")[2]
    block = f"<!-- result load -->\n`serving.capacity --listeners 8 64`, on Zen 4:\n\n{table}\n<!-- end -->"
    assert page.read_text() == head + block + tail


def test_output_without_a_table_is_refused(page):
    with pytest.raises(ValueError, match="printed no table"):
        Result("serving.capacity", "Zen 4", "Traceback\n").save("load")


def test_the_tables_of_a_failed_benchmark_are_refused(tmp_path, monkeypatch):
    (tmp_path / "fails.py").write_text(f"print({LOAD_OUTPUT!r})\nraise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="the page is unchanged"):
        publish.run(["fails"])


def test_a_published_command_has_no_local_paths():
    command = ["speech.live", "--noises", "/a.wav", "/b.wav", "--config", "deploy/cpu.yaml"]
    assert publish.without_paths(command) == "speech.live --noises PATH --config deploy/cpu.yaml"


def test_the_load_plot_shows_gaps_and_failures_as_percentages(page):
    Result("serving.capacity", "Zen 4", LOAD_OUTPUT).save("load")
    lines = {line.get_label(): list(line.get_ydata()) for axes in plots.draw_load().axes for line in axes.lines}
    assert (lines["p95"], lines["gaps in the audio"], lines["refused or failed"]) == ([0.2, 3], [0, 1], [0, 25])


def test_the_other_plots_show_the_page():
    bars = plots.draw_peers().axes[1].patches
    assert [bar.get_width() for bar in bars] == [float(row["Ratio"]) for row in Result.load("llama-cpp").rows()]
    cut_offs = list(plots.draw_turns().axes[0].lines[0].get_xdata())
    assert len(cut_offs) > 2 and cut_offs == sorted(cut_offs, reverse=True)
