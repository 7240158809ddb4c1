"""Runs each stock client against a real mesh. Takes the clients' Python, and then any options of `voxmesh serve`."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

HERE = Path(__file__).resolve().parent
EXAMPLES = [HERE.parents[1] / f"examples/with_{name}.py" for name in ("openai", "pipecat", "livekit")]
KEY = "the-key"
TIMEOUT_SECONDS = 120
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OTEL_SDK_DISABLED": "true",
}


def passes(python, script, env):
    with tempfile.TemporaryDirectory() as folder, suppress(subprocess.TimeoutExpired):
        command = [os.path.abspath(python), "-u", script]
        return subprocess.run(command, env=env, cwd=folder, timeout=TIMEOUT_SECONDS).returncode == 0
    return False


def main(python, *options):
    ports = ["--http-port=0", "--grpc-port=0", "--wyoming-port=0"]
    command = [sys.executable, "-m", "voxmesh_services", "serve", *ports, f"--api-key={KEY}", "--log-level=warning"]
    failed = []
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE, text=True) as mesh:
        try:
            url, wyoming = re.search(r"(http\S+), Wyoming (\S+),", mesh.stdout.readline()).groups()
            env = (
                os.environ | NO_TELEMETRY | {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": KEY, "WYOMING": wyoming}
            )
            for script in [*EXAMPLES, *sorted(HERE.glob("check_*.py"))]:
                print(f"\n== {script.name}", flush=True)
                if not passes(python, script, env):
                    failed.append(script.name)
        finally:
            mesh.terminate()
    print(f"\nFailed: {', '.join(failed)}" if failed else "\nEvery client works.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
