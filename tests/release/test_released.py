"""What was written from the user docs of the last release still works. That release comes from git's history."""

import json
import os
import re
import subprocess
import sys
import tomllib
from contextlib import ExitStack, chdir

import pytest
from ruamel.yaml import YAML

from cluster import call, check_out, free_port, program, running
from helpers import QUESTION, ROOT, audio_of, stage_status, text_of, wait_for
from upstream import saying, serve_upstream
from voxmesh import Client, start_mesh
from voxmesh.core.settings import SECRETS
from voxmesh.errors import Unavailable
from voxmesh.reading.lexicon import load_lexicon
from voxmesh.reading.spoken import TextNormalizer
from voxmesh.transport import LINK_VERSION

RELEASE = "93bff1b"
FIRST_RELEASE = "074adab"  # only its config files and chart values are promised to work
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
def trees(tmp_path_factory):
    return {commit: check_out(commit, tmp_path_factory.mktemp(commit)) for commit in (RELEASE, FIRST_RELEASE)}


@pytest.fixture
def released(trees):
    return trees[RELEASE]


def environment_of(tree):
    return os.environ | {"PYTHONPATH": f"{tree}/shared:{tree}/services"}


def describe(tree, *configs):
    description = json.loads(
        subprocess.check_output([sys.executable, "-c", DESCRIBE, *configs], env=environment_of(tree))
    )
    assert description["origin"].startswith(str(tree))
    return description


@pytest.mark.parametrize("commit", [RELEASE, FIRST_RELEASE])
def test_config_files_mean_the_same_and_the_last_releases_names_and_flags_are_kept(trees, commit, tmp_path):
    tree = trees[commit]
    (empty := tmp_path / "empty.yaml").touch()
    [defaults] = describe(tree, empty)["settings"]
    # An empty secret is refused, since it would serve without a key. So the file leaves those keys out.
    given = {key: value for key, value in defaults.items() if value or key not in SECRETS}
    (every_key := tmp_path / "every-key.yaml").write_text(json.dumps(given))
    (with_secrets := tmp_path / "secrets.yaml").write_text(json.dumps(dict.fromkeys(defaults.keys() & SECRETS, "a")))
    configs = empty, every_key, with_secrets, *sorted(tree.glob("deploy/*.yaml"))
    old, new = describe(tree, *configs), describe(ROOT, *configs)
    for before, after in zip(old["settings"], new["settings"], strict=True):
        assert {key: after[key] for key in before} == before
    if commit == RELEASE:
        assert {"voxmesh.Client.chat", "voxmesh.errors.TooLarge", "serve --voice"} <= old["names"].keys()
        for name, form in old["names"].items():
            if not name.startswith("voxmesh.client.Plan"):  # no doc shows it
                assert new["names"][name][: len(form)] == form, name


def test_the_public_protos_break_nothing(released):
    command = [program("buf"), "breaking", ROOT / "proto", "--against", released / "proto", "--error-format=json"]
    breaks = [json.loads(line) for line in subprocess.run(command, capture_output=True).stdout.splitlines()]
    # Description.serving has another number, which keeps that release's gateways off today's stages.
    [public] = [found["message"] for found in breaks if not found["path"].endswith("stream.proto")]
    assert '"serving" on message "Description"' in public


@pytest.mark.parametrize(("name", "library"), [("openai", "today's"), ("grpc", "today's"), ("grpc", "released")])
def test_the_released_examples_work_with_todays_server(released, mesh, tmp_path, name, library):
    env = environment_of(released if library == "released" else ROOT)
    env |= {"OPENAI_BASE_URL": f"{mesh.http_url}/v1", "VOXMESH_SERVER": mesh.grpc_address}
    printed = subprocess.check_output([sys.executable, released / f"examples/with_{name}.py"], env=env, cwd=tmp_path)
    assert b"capital" in printed.rpartition(b"live:")[2] and (tmp_path / "reply.wav").stat().st_size > 24000


def test_the_released_plugin_and_hooks_are_served(released, tmp_path, monkeypatch):
    plugin = released / "examples/wav2vec2_plugin"
    [(group, entries)] = tomllib.loads((plugin / "pyproject.toml").read_text())["project"]["entry-points"].items()
    (installed := tmp_path / "plugin-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: plugin\nVersion: 0\n")
    (installed / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, entries.items())]))
    monkeypatch.setenv("PYTHONPATH", f"{environment_of(ROOT)['PYTHONPATH']}:{tmp_path}:{plugin}")
    options = {"only": "transcription,text", "ears": "facebook/wav2vec2-base-960h", "hooks": "shop_hooks:Shop"}
    with serve_upstream() as upstream, chdir(released / "examples"):
        upstream.response_steps = saying("Use 4111 1111 ", "1111 1111 to pay.")
        with start_mesh(thinker_url=upstream.url, **options) as client:
            assert "capital" in client.transcribe(QUESTION).text.lower()
            assert text_of(client.chat("When are you open?", text_only=True)) == "Use a card number to pay."
    assert "nine to five" in upstream.bodies[0]["messages"][0]["content"]


def test_the_lexicon_of_the_released_docs_is_read(released, tmp_path):
    lexicon = re.search(r"--lexicon FILE.*?```yaml\n(.*?)```", (released / "docs/voices.md").read_text(), re.DOTALL)[1]
    (path := tmp_path / "lexicon.yaml").write_text(lexicon)
    assert "engine x" in "".join(TextNormalizer("en", True, load_lexicon(str(path))).normalize("nginx"))


def start_service(stack, tree, *arguments, stderr=None):
    """Runs `voxmesh stage` from that tree. Returns the process, its gRPC address and its HTTP port."""
    grpc_port, http_port = free_port(), free_port()
    ports = f"--grpc-port={grpc_port}", f"--http-port={http_port}"
    command = [sys.executable, "-m", "voxmesh_services", "stage", *arguments, *ports]
    process = stack.enter_context(running(command, env=environment_of(tree), stderr=stderr, text=True))
    return process, f"127.0.0.1:{grpc_port}", http_port


def test_in_a_rollout_each_gateway_uses_the_stages_of_its_own_release_alone(released, mesh):
    new = {stage: stage_status(mesh)[stage].address for stage in ("talker", "vocoder")}

    def start_gateway(tree, *addresses):
        stages = ",".join(f"{stage}={address}" for by_stage in addresses for stage, address in by_stage.items())
        options = f"--stages={stages}", "--admission=off", "--turn-model=off"
        process, address, port = start_service(stack, tree, "gateway", *options, stderr=subprocess.PIPE)
        wait_for(lambda: process.poll() is not None or call("127.0.0.1", port, "/healthz")[0] == 200)
        assert process.poll() is None, process.stderr.read()
        client = stack.enter_context(Client(address))
        assert any("listening" in line for line in process.stderr)
        return process, client, lambda: call("127.0.0.1", port, "/readyz")

    def serving_addresses(client):
        wait_for(lambda: all(replica.pid for replica in client.status().stages))  # each has answered the gateway
        return {replica.address for replica in client.status().stages if replica.serving}

    with ExitStack() as stack:
        old = {stage: start_service(stack, released, stage)[1] for stage in new}
        gateways = [(start_gateway(tree, old, new), used) for tree, used in ((ROOT, new), (released, old))]
        for (_, client, readyz), used in gateways:
            wait_for(lambda readyz=readyz: readyz()[0] == 200, 200)  # the old stages are still loading
            assert serving_addresses(client) == set(used.values())
            assert len(audio_of(client.speak("Hello there."))) > 10000

        (old_gateway, client, _), _ = gateways[1]
        events = client.speak("This sentence is here to take up time. " * 3)
        next(events)
        old_gateway.terminate()
        assert list(events)[-1].finish.reason == "stop"

        stranded, client, readyz = start_gateway(ROOT, new | {"talker": old["talker"]})
        mismatch = f"link version 0, and this gateway has {LINK_VERSION}"
        assert any(mismatch in line for line in stranded.stderr)
        status, body = readyz()
        assert status == 503 and mismatch in json.loads(body)["version_mismatches"]["talker"]
        with pytest.raises(Unavailable, match=f"the talker at {old['talker']} has {mismatch}"):
            list(client.speak("Hello."))


@pytest.mark.parametrize("commit", [RELEASE, FIRST_RELEASE])
@pytest.mark.parametrize("presets", [[], ["cpu"], ["qwen3-omni"], ["qwen3-omni", "tensor-parallel"], ["one-gpu"]])
def test_released_chart_values_render_the_same_objects(trees, commit, presets):
    def render(tree, *flags):
        files = ["values.yaml", *(f"values-{preset}.yaml" for preset in presets)]
        command = [program("helm"), "template", "voxmesh", tree / CHART, "--set", "meshSecret.existingSecret=mine"]
        command.append(
            "--set=apiKey.enabled=true,apiKey.existingSecret=my-key"
        )  # without one, today's chart makes a key
        command += [f"--values={trees[commit] / CHART / name}" for name in files]
        objects = list(YAML(typ="safe", pure=True).load_all(subprocess.check_output([*command, *flags])))
        for rendered in objects:
            if rendered["kind"] == "Deployment":
                rendered["metadata"].pop("annotations", None)  # the link version
        return objects

    # The first release's rollouts had shorter delays by default.
    first_delays = "--set=defaults.minReadySeconds=0,defaults.preStopSeconds=0,gateway.preStopSeconds=5"
    flags = [first_delays] if commit == FIRST_RELEASE else []
    expected = render(trees[commit])
    for deployment in (o for o in expected if o["kind"] == "Deployment"):
        pod = deployment["spec"]["template"]["spec"]
        pod["shareProcessNamespace"] = True  # so that a starting pod gets SIGTERM
        for probe in (pod["containers"][0][f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")):
            if command := probe.get("exec", {}).get("command"):  # the script now takes its timeout, which was 3 s
                python, flag, _, service, *ports = command
                script = (ROOT / CHART / "files/probe.py").read_text()
                probe["exec"]["command"] = [python, flag, script, service, "3", *ports]
    [gateway] = [o for o in expected if (o["kind"], o["metadata"]["name"]) == ("Deployment", "voxmesh-gateway")]
    pod = gateway["spec"]["template"]["spec"]
    pod["terminationGracePeriodSeconds"] += 20  # for a call's last turn
    env = pod["containers"][0]["env"]
    env.insert(env.index({"name": "HOME", "value": "/tmp"}), {"name": "HF_HOME", "value": "/tmp/models"})
    assert render(ROOT, "--set=callDrainSeconds=0", *flags) == expected
