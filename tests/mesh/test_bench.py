"""`voxmesh bench`, against the mesh."""

import json
import sys

import pytest
from click.testing import CliRunner
from PIL import Image

from helpers import ROOT
from voxmesh_services.cli import main


@pytest.mark.parametrize(
    "flags", ["--spoken --clients 2 --rate 2", "--speech --listeners 2", "--capacity --limit 1e-6 --listeners 1"]
)
def test_it_writes_a_table_json_and_a_plot(mesh, tmp_path, flags):
    arguments = f"bench --server {mesh.http_url} --seconds 1 --max-tokens 4 --prompt Hi. -o {tmp_path}/out.json"
    result = CliRunner().invoke(main, f"{arguments} {flags}".split())
    assert result.exit_code == 0 and "UNDERRUNS" in result.stdout, result.output
    report = json.loads((tmp_path / "out.json").read_text())
    assert len(report["runs"]) == 1 + ("--rate" in flags)
    assert report.get("capacity") == (0 if "--capacity" in flags else None), "no reply starts within a microsecond"
    for run in report["runs"]:
        assert run["requests"] and not run["failures"] and run["first_audio"]["p99"] >= run["first_audio"]["p50"] > 0
        assert bool(run["first_token"]) != ("--speech" in flags)
    assert Image.open(tmp_path / "out.png").width > 500


def test_without_the_plot_extra_it_writes_the_figures_and_gives_the_command(mesh, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    arguments = f"bench --server {mesh.http_url} --seconds 0.1 --speech --clients 1 -o {tmp_path}/out.json"
    result = CliRunner().invoke(main, arguments.split())
    assert result.exit_code == 0 and f'-m pip install -e "{ROOT}[plot]"' in result.stdout, result.output
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]
