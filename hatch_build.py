"""Compiles the native CPU kernels into the wheel. Without them voxmesh runs on PyTorch alone, and says so."""

import os
import platform
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"
BUILDS = {"avx2": AVX2, "avx512": AVX512, "avx512bf16": f"{AVX512} -mavx512bf16 -mavx512vnni"}
FLAGS = "-O3 -std=gnu11 -fopenmp -shared -fPIC -fno-math-errno -fno-strict-aliasing -ffp-contract=fast -Wall"


class NativeKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            return
        folder = Path(self.root, "shared/voxmesh/kernels")
        for name, instructions in BUILDS.items():
            library = folder / f"lib{name}.so"
            library.unlink(missing_ok=True)  # a running mesh may have the old one mapped
            compiler = shlex.split(f"{os.environ.get('CC', 'cc')} {FLAGS} {instructions}")
            try:
                subprocess.run([*compiler, folder / "csrc/decoder.c", "-o", library, "-lm"], check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                self.app.display_warning(f"the {name} kernels were not built: {error}")
                continue
            build_data["artifacts"].append(f"/{library.relative_to(self.root)}")
            build_data["pure_python"] = False
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")
