"""Part of the job with --only, started by `start_mesh`, and a model from another package."""

import subprocess
import sys

import openai
import psutil
import pytest

from helpers import QUESTION, ROOT, api_of, audio_of, fetch, is_alive, launch, process_of, wait_for, wait_until_ready
from realtime import call, question
from voxmesh import Client, StartupError, start_mesh

ABSENT = {"ears": "/no/such/ears", "thinker": "/no/such/thinker", "voice": "/no/such/voice.onnx"}
HELLO = [{"role": "user", "content": "Hi"}]


def answers(mesh):
    """For each job's route: its result, or its refusal."""
    api = api_of(mesh)
    routes = {
        "speech": lambda: len(api.audio.speech.create(model="", voice="alloy", input="Hello.").content) > 1000,
        "transcription": lambda: (
            "capital of france" in api.audio.transcriptions.create(model="", file=QUESTION).text.lower()
        ),
        "text": lambda: (
            api.chat.completions.create(model="", messages=HELLO, max_tokens=2).usage.completion_tokens == 2
        ),
    }
    results = {}
    for job, route in routes.items():
        try:
            results[job] = route()
        except openai.BadRequestError as error:
            results[job] = error.body["message"].partition("; ")[2]
    return results


@pytest.mark.parametrize(
    ("job", "option", "stages"),
    [
        ("speech", "voice", ["talker", "vocoder"]),
        ("transcription", "ears", ["encoder"]),
        ("text", "thinker", ["thinker"]),
    ],
)
async def test_one_job_starts_just_its_stages_and_other_routes_name_the_option(job, option, stages):
    before = psutil.Process().children(recursive=True)
    with start_mesh(only=job, **{name: path for name, path in ABSENT.items() if name != option}) as mesh:
        assert [replica.stage for replica in mesh.status().stages] == stages
        assert fetch(mesh, "GET", "/readyz")[0] == 200
        refusals = {other: f"--only must include {other}" for other in ("speech", "transcription", "text")}
        assert answers(mesh) == refusals | {job: True}
        if job == "transcription":
            async with call(mesh, type="transcription") as line:
                await line.speak(question())
                assert (
                    "France" in (await line.until("conversation.item.input_audio_transcription.completed")).transcript
                )
        processes = [process for process in psutil.Process().children(recursive=True) if process not in before]
    assert processes
    wait_for(lambda: not any(map(is_alive, processes)))


def test_start_mesh_names_a_wrong_option_and_its_mesh_ends_with_a_killed_program():
    with pytest.raises(StartupError, match="unknown setting thinkr; did you mean thinker"):
        start_mesh(thinkr="x").__enter__()
    code = """if True:
        import sys, voxmesh
        with voxmesh.start_mesh(only="text", thinker_url="http://127.0.0.1:1"):
            print("torch" in sys.modules, flush=True)
            input()
    """
    with psutil.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        assert program.stdout.readline() == b"False\n"
        processes = program.children(recursive=True)
        program.kill()
    assert len(processes) == 3
    wait_for(lambda: not any(map(is_alive, processes)))


def test_the_example_plugin_is_installed_and_served(tmp_path, monkeypatch):
    plugin = ROOT / "examples/wav2vec2_plugin"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path, plugin], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with start_mesh(only="transcription,speech", ears="facebook/wav2vec2-base-960h") as mesh:
        assert mesh.status().stages[0].model == "facebook/wav2vec2-base-960h"
        assert answers(mesh) == {"speech": True, "transcription": True, "text": "--only must include text"}


@pytest.mark.skipif(sys.platform != "linux", reason="only there are stages forked")
def test_stages_outlive_their_fork_server_and_are_still_restarted():
    with launch(only="speech") as mesh, Client(mesh.grpc_address) as client:
        talker = process_of(mesh, "talker")
        psutil.Process(talker.pid).parent().kill()
        assert len(audio_of(client.speak("Hello there."))) > 10000
        talker.kill()
        wait_for(lambda: process_of(mesh, "talker") is not talker)
        wait_until_ready(mesh)
        assert len(audio_of(client.speak("Hello there."))) > 10000
