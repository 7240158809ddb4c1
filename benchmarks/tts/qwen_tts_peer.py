"""Calling the makers' `qwen-tts` package, which needs an older transformers than ours."""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

PACKAGES = Path(__file__).parents[2] / ".tools-qwen-tts"


class QwenTtsPeer(subprocess.Popen[bytes]):
    """A process that runs the functions of qwen_tts_process.py. Use it in a `with` statement."""

    def __init__(self) -> None:
        if not PACKAGES.is_dir():
            raise FileNotFoundError(f"{PACKAGES} is missing: run `make tools`")
        command = [sys.executable, str(Path(__file__).with_name("qwen_tts_process.py"))]
        environment = os.environ | {"PYTHONPATH": str(PACKAGES)}
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def call(self, function: str, folder: Path, *arguments: Any, **keywords: Any) -> Any:
        assert self.stdin and self.stdout
        pickle.dump((function, (str(folder), *arguments), keywords), self.stdin)
        self.stdin.flush()
        answer = pickle.load(self.stdout)
        if isinstance(answer, Exception):
            raise answer
        return answer
