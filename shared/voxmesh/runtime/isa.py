"""Capping the instruction set of torch and its libraries, for --cpu-isa."""

ISA_VARIABLES = {
    "avx2": {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"},
    # ATen has nothing above AVX-512.
    "avx512": {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_VNNI", "MKL_ENABLE_INSTRUCTIONS": "AVX512_E1"},
}


def isa_environment(cpu_isa: str | None) -> dict[str, str]:
    """Each library reads its variable once, so a process needs these before it imports torch."""
    return ISA_VARIABLES[cpu_isa] if cpu_isa else {}
