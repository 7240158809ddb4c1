"""The runs as a table and as a plot."""

from pathlib import Path

from voxmesh_services.bench.client import Json

LOADS = {"clients": "clients in a closed loop", "rate": "requests a second", "listeners": "listeners"}
ROW = "{:<15}{:>8}{:>8}{:>20}{:>20}{:>7}{:>11}{:>10}"
HEAD = "\n".join(
    [
        ROW.format("", "", "", "FIRST TOKEN, MS", "FIRST AUDIO, MS", "RTF", "", ""),
        ROW.format("LOAD", "REPLIES", "FAILED", "p50/p95/p99", "p50/p95/p99", "p50", "UNDERRUNS", "GAP-FREE"),
    ]
)


def _milliseconds(percentiles: dict[str, float]) -> str:
    return "/".join(f"{1000 * seconds:.0f}" for seconds in percentiles.values()) or "-"


def table_row(run: Json) -> str:
    [load] = (f"{name} {run[name]:g}" for name in LOADS if name in run)
    times = [_milliseconds(run["first_token"]), _milliseconds(run["first_audio"])]
    factor = f"{run['real_time_factor']['p50']:.2f}" if run["real_time_factor"] else "-"
    row = ROW.format(load, run["requests"], run["failures"], *times, factor, run["underruns"], f"{run['gap_free']:.1%}")
    return "\n".join([row, *(f"  {count} failed: {error}" for error, count in list(run["errors"].items())[:3])])


def plot(runs: list[Json], limit_seconds: float, path: Path) -> None:
    from matplotlib.figure import Figure

    kinds = [name for name in LOADS if any(name in run for run in runs)]
    figure = Figure(figsize=(6 * len(kinds), 6), layout="constrained")
    columns = figure.subplots(2, len(kinds), sharex="col", squeeze=False).T
    for kind, (latency_axes, gap_axes) in zip(kinds, columns, strict=True):
        series = sorted((run for run in runs if kind in run), key=lambda run: run[kind])
        loads = [run[kind] for run in series]
        for name in ("p50", "p95", "p99"):
            latency_axes.plot(loads, [run["first_audio"].get(name) for run in series], "o-", label=name)
        latency_axes.axhline(limit_seconds, color="grey", linestyle=":", label="limit")
        latency_axes.set(ylabel="first audio, s", ylim=(0, None))
        latency_axes.legend()
        gap_axes.plot(loads, [100 * run["gap_free"] for run in series], "o-")
        gap_axes.set(xlabel=LOADS[kind], ylabel="replies whole and free of gaps, %", ylim=(0, 105))
    figure.savefig(path, dpi=120)
