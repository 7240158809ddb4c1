"""Programs and files that were written for the last release still work. Its code comes from git's history."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest
from ruamel.yaml import YAML

from cluster import program, running
from helpers import ROOT, audio_of
from voxmesh import Client

RELEASE = "074adab"
CHART = "deploy/helm/voxmesh"
# Prints the public names, signatures and flags of whichever voxmesh it imports, and how that reads a config file.
DESCRIBE = """
import importlib, inspect, json, pathlib, sys
import click
from voxmesh_services.cli import main, __file__ as origin

names = {}
def add(name, value):
    parameters = inspect.signature(value).parameters.values() if inspect.isfunction(value) else ()
    names[name] = [[p.name, p.kind.name, repr(p.default)] for p in parameters]

for path in ("voxmesh", "voxmesh.client", "voxmesh.errors"):
    module = importlib.import_module(path)
    for name, value in vars(module).items():
        if name in getattr(module, "__all__", ()) or (name[0] != "_" and getattr(value, "__module__", "") == path):
            add(f"{path}.{name}", value)
            for member in vars(value) if inspect.isclass(value) else ():
                if member[0] != "_" or member == "__init__":
                    add(f"{path}.{name}.{member}", getattr(value, member))
            if hasattr(value, "http_status"):
                names[f"{path}.{name}"] = [value.code, value.http_status]

context = click.Context(main)
for command in main.list_commands(context):
    for parameter in main.get_command(context, command).params:
        if not getattr(parameter, "hidden", False):
            for flag in parameter.opts:
                names[f"{command} {flag}"] = [parameter.multiple, parameter.required, str(parameter.default)]

load_settings = sys.modules[main.get_command(context, "serve").callback.__module__].load_settings
settings = [load_settings(pathlib.Path(path)).model_dump() for path in sys.argv[1:]]
print(json.dumps({"origin": origin, "names": names, "settings": settings}))
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"these tests need the commit {RELEASE}: run `git fetch --unshallow`"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def environment_of(tree):
    return os.environ | {"PYTHONPATH": f"{tree}/shared:{tree}/services"}


def describe(tree, *configs):
    description = json.loads(
        subprocess.check_output([sys.executable, "-c", DESCRIBE, *configs], env=environment_of(tree))
    )
    assert description["origin"].startswith(str(tree))
    return description


def test_names_signatures_flags_and_config_keys_are_kept(released, tmp_path):
    (empty := tmp_path / "empty.yaml").touch()
    [defaults] = describe(released, empty)["settings"]
    (every_key := tmp_path / "every-key.yaml").write_text(json.dumps(defaults))
    configs = empty, every_key, released / "deploy/voxmesh.yaml"
    old, new = describe(released, *configs), describe(ROOT, *configs)
    assert {"voxmesh.Client.chat", "voxmesh.errors.TooLarge", "serve --voice"} <= old["names"].keys()
    old["names"]["say text"][1] = False  # it may now be left out, for --file
    for name, form in old["names"].items():
        assert new["names"][name][: len(form)] == form, name
    for before, after in zip(old["settings"], new["settings"], strict=True):
        assert {key: after[key] for key in before} == before


def test_the_protos_break_nothing(released):
    def breaking(new, old):
        return subprocess.run(
            [program("buf"), "breaking", new / "proto", "--against", old / "proto"], capture_output=True
        )

    result = breaking(ROOT, released)
    assert result.returncode == 0, result.stdout + result.stderr
    assert b"deleted" in breaking(released, ROOT).stdout, "the way back would break"


@pytest.mark.parametrize("name", ["openai", "grpc"])
def test_the_released_examples_and_client_work_with_todays_server(released, mesh, tmp_path, name):
    env = environment_of(released) | {"OPENAI_BASE_URL": f"{mesh.http_url}/v1", "VOXMESH_SERVER": mesh.grpc_address}
    printed = subprocess.check_output([sys.executable, released / f"examples/with_{name}.py"], env=env, cwd=tmp_path)
    assert b"capital" in printed.rpartition(b"live:")[2] and (tmp_path / "reply.wav").stat().st_size > 24000


def test_gateways_and_stages_of_both_releases_mix_as_in_a_rolling_upgrade(released, mesh, client):
    addresses = {replica.stage: replica.address for replica in client.status().stages}

    def start(stack, tree, *arguments):
        command = [sys.executable, "-m", "voxmesh_services", "stage", *arguments, "--grpc-port=0", "--http-port=0"]
        process = stack.enter_context(running(command, env=environment_of(tree), stderr=subprocess.PIPE, text=True))
        port = re.search(r"grpc_port (\d+)", process.stderr.readline())[1]
        assert any("ready" in line for line in process.stderr)
        return f"127.0.0.1:{port}"

    with ExitStack() as stack:
        old_talker = start(stack, released, "talker")
        for tree, talker in ((released, addresses["talker"]), (ROOT, old_talker)):
            stages = f"thinker={addresses['thinker']},talker={talker},vocoder={addresses['vocoder']}"
            with Client(start(stack, tree, "gateway", "--stages", stages)) as mixed:
                assert len(audio_of(mixed.chat("Hi", max_tokens=8, speed=1.5))) > 6000


@pytest.mark.parametrize("presets", [[], ["cpu"], ["qwen3-omni"], ["qwen3-omni", "tensor-parallel"], ["one-gpu"]])
def test_released_chart_values_render_the_same_objects(released, presets):
    """Apart from the delays of a rollout, whose defaults are longer."""
    released_delays = "--set=defaults.minReadySeconds=0,defaults.preStopSeconds=0,gateway.preStopSeconds=5"

    def render(tree, *flags):
        files = ["values.yaml", *(f"values-{preset}.yaml" for preset in presets)]
        command = [program("helm"), "template", "voxmesh", tree / CHART, "--set", "meshSecret.existingSecret=mine"]
        command += [f"--values={released / CHART / name}" for name in files]
        return list(YAML(typ="safe", pure=True).load_all(subprocess.check_output([*command, *flags])))

    assert render(ROOT, released_delays) == render(released) != []
