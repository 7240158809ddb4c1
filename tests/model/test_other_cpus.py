"""Builds for CPUs that this machine may lack, against the AVX2 build, which test_native.py holds to the reference."""

import platform
import subprocess

import numpy as np
import pytest

from helpers import ROOT

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="x86-64 Linux only"
)
FLAGS = f"-O2 -std=gnu11 -fno-math-errno -fno-strict-aliasing -I{ROOT}/shared/voxmesh/kernels/cpu/csrc"
AVX2 = "cc -mavx2 -mfma -mf16c"
ARM = "aarch64-linux-gnu-gcc -static -Wall -Werror"
EMULATED_AVX512 = f'{AVX2} -fopenmp -Wno-psabi -O1 -I{ROOT}/tests/support/emulated -DISA_HEADER="isa_avx512.h"'


def results_of(folder, compiler, *emulator):
    program, (command, *flags) = folder / "driver", compiler.split()
    source = ROOT / "tests/support/kernel_driver.c"
    subprocess.run([command, *FLAGS.split(), *flags, source, "-o", program, "-lm"], check=True)
    lines = subprocess.check_output([*emulator, program], text=True).splitlines()
    return [(line.split()[0], np.array(line.split()[1:], float)) for line in lines]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return results_of(tmp_path_factory.mktemp("avx2"), f"{AVX2} -fopenmp")


@pytest.mark.compiles
@pytest.mark.parametrize(
    "build",
    [
        pytest.param([f"{ARM} -pthread -march=armv8.4-a+dotprod", "qemu-aarch64"], id="neon, as on a Mac"),
        pytest.param([f"{ARM} -fopenmp", "qemu-aarch64"], id="neon, as on Linux"),
        pytest.param([f"{AVX2} -pthread"], id="avx2 without OpenMP"),
        pytest.param([EMULATED_AVX512], id="avx512"),
        pytest.param([f"{EMULATED_AVX512} -DEMULATE_VNNI"], id="avx512 with VNNI"),
    ],
)
def test_every_kernel_gives_the_same_results(tmp_path, expected, build):
    results = results_of(tmp_path, *build)
    assert [name for name, _ in results] == [name for name, _ in expected]
    for (name, values), (_, wanted) in zip(results, expected, strict=True):
        # Sums of other lane counts can round a 16-bit value the other way.
        tolerance = 2e-3 if name.startswith("run_") else 3e-4
        if name.endswith("w8a8"):  # its rows have 7 bits on some CPUs, and 8 on others
            tolerance = 0.03
        assert np.abs(wanted).max() > 0.1
        np.testing.assert_allclose(values, wanted, atol=tolerance, rtol=0, err_msg=name)
