"""Compiles the native CPU kernels into the wheel. Without them voxmesh runs on PyTorch alone, and says so."""

import os
import platform
import shlex
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"
X86_BUILDS = {
    "avx2": AVX2,
    "avxvnni": f"{AVX2} -mavxvnni",
    "avx512": AVX512,
    "avx512vnni": f"{AVX512} -mavx512vnni",
    "avx512bf16": f"{AVX512} -mavx512vnni -mavx512bf16",
}
BUILDS = {"x86_64": X86_BUILDS, "aarch64": {"neon": ""}, "arm64": {"neon": ""}}
THREADS = {"Linux": "-fopenmp", "Darwin": "-pthread"}  # Apple's compiler lacks OpenMP
FLAGS = "-O3 -std=gnu11 -shared -fPIC -fno-math-errno -fno-strict-aliasing -ffp-contract=fast -Wall"


class NativeKernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if platform.system() not in THREADS:
            return
        builds = BUILDS.get(platform.machine(), {})
        with ThreadPoolExecutor() as pool:
            libraries = list(pool.map(partial(self._compile, THREADS[platform.system()]), builds, builds.values()))
        for library in filter(None, libraries):
            build_data["artifacts"].append(f"/{library.relative_to(self.root)}")
            build_data["pure_python"] = False
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def _compile(self, threads: str, name: str, instructions: str) -> Path | None:
        folder = Path(self.root, "shared/voxmesh/kernels/cpu")
        library = folder / f"lib{name}.so"
        unfinished = library.with_suffix(f".{os.getpid()}.so")  # a running mesh may load the library at any moment
        compiler = shlex.split(f"{os.environ.get('CC', 'cc')} {FLAGS} {threads} {instructions}")
        try:
            subprocess.run([*compiler, folder / "csrc/library.c", "-o", unfinished, "-lm"], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"the {name} kernels were not built: {error}")
            library.unlink(missing_ok=True)  # an older build no longer matches the sources
            return None
        return unfinished.replace(library)
