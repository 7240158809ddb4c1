"""The plots of docs/benchmarks.md, drawn from its tables."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from harness.results import PAGE, Result, Row

PEERS = {
    "cascade": "The cascade against the hand-built stack",
    "llama-cpp": "The thinker against llama.cpp",
    "transcription": "whisper-tiny against faster-whisper",
    "kokoro": "Kokoro against onnxruntime",
}
UNPLOTTED_WORK = "to its first audio"  # Kokoro's peer does not stream, so this ratio would dwarf the others.
WIDTH_INCHES = 8


def column(rows: list[Row], title: str, index: int = 0) -> list[float]:
    """Return a column's numbers. `index` chooses among those of a cell such as "216, 1619"."""
    return [float(row[title].split(", ")[index].removesuffix("%").replace(",", "")) for row in rows]


def draw_load() -> Figure:
    result = Result.load("load")
    rows = result.rows()
    listeners = column(rows, "Listeners")
    figure = Figure(figsize=(WIDTH_INCHES, 3.2), layout="constrained")
    figure.suptitle(f"The default cascade under load, on two cores of {result.machine}")
    delay_axes, gap_axes = figure.subplots(1, 2, sharex=True)
    for name in ("p50", "p95"):
        delay_axes.plot(listeners, column(rows, f"First audio, {name}, s"), "o-", label=name)
    delay_axes.axhline(1, color="grey", linestyle=":", label="limit for p95")
    delay_axes.set(ylabel="first audio, s", ylim=(0, None))
    for title, label, style in (("Gaps", "gaps in the audio", "go-"), ("Failed", "refused or failed", "rx--")):
        counts = zip(column(rows, title), column(rows, "Requests"), strict=True)
        gap_axes.plot(listeners, [100 * count / requests for count, requests in counts], style, label=label)
    top = max(10, gap_axes.get_ylim()[1])
    gap_axes.set(ylabel="in 100 requests", ylim=(-top / 20, top))
    for axes in figure.axes:
        axes.set(xlabel="listeners", xticks=listeners)
    figure.legend(loc="outside lower center", ncols=5, fontsize="small", frameon=False)
    return figure


def draw_ratios(axes: Axes, rows: list[Row]) -> None:
    for row, ratio in zip(rows, column(rows, "Ratio"), strict=True):
        label = next(iter(row.values()))
        targets = column([row], "Target") if row["Target"] else []
        axes.barh(label, ratio, color="moccasin" if "missed" in row["Target"] else "lightskyblue")
        axes.plot(targets, [label] * len(targets), "k|", markersize=12, markeredgewidth=2)
        axes.text(max([ratio, *targets]), label, f"  {ratio:.2f}", verticalalignment="center")
    axes.axvline(1, color="grey", linestyle=":")
    axes.set(ylim=(len(rows) - 0.4, -0.6), xmargin=0.15)


def draw_peers() -> Figure:
    results = {title: Result.load(name) for name, title in PEERS.items()}
    tables = [
        [row for row in result.rows() if row["Ratio"] and UNPLOTTED_WORK not in row.values()]
        for result in results.values()
    ]
    heights = [len(rows) for rows in tables]
    figure = Figure(figsize=(WIDTH_INCHES, 2 + 0.25 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(tables), sharex=True, height_ratios=heights)
    for axes, (title, result), rows in zip(panels, results.items(), tables, strict=True):
        draw_ratios(axes, rows)
        axes.set_title(f"{title}, on {result.machine}", loc="right", fontsize="medium", fontweight="bold")
    panels[-1].set_xlabel("times as fast as the peer (black: the target; orange: missed)")
    return figure


def threshold(row: Row) -> float:
    return float(row["Rule"].partition("threshold of ")[2] or 0)


def draw_turns() -> Figure:
    rows = sorted((row for row in Result.load("turn-curve").rows() if "medium" in row["Rule"]), key=threshold)
    [cut_off_title] = (title for title in rows[0] if title.startswith("Cut off") and title.endswith("recordings"))
    cut_offs = column(rows, cut_off_title)
    default_index = [threshold(row) for row in rows].index(0)
    delay_titles = [title for title in rows[0] if title.startswith("Delay")]
    figure = Figure(figsize=(WIDTH_INCHES, 3.4), layout="constrained")
    figure.suptitle("Delay against cut-offs as the threshold moves, in simulated time")
    panels = figure.subplots(1, len(delay_titles), sharex=True, sharey=True)
    for axes, title in zip(panels, delay_titles, strict=True):
        for index, name in enumerate(("p50", "p90")):
            axes.plot(cut_offs, column(rows, title, index), "o-", label=name)
        axes.axvline(cut_offs[default_index], color="grey", linestyle=":", label="the default")
        axes.set_title(title.partition(": ")[2], fontsize="small")
    panels[0].set(ylabel="end of speech to end of turn, ms", ylim=(0, None))
    panels[len(panels) // 2].set_xlabel("pauses in recorded sentences that cut the caller off, %")
    figure.legend(handles=panels[0].lines, loc="outside lower center", ncols=3, fontsize="small", frameon=False)
    return figure


def draw_all() -> None:
    for name, draw in {"load": draw_load, "peers": draw_peers, "turns": draw_turns}.items():
        draw().savefig(PAGE.with_name("plots") / f"{name}.png", dpi=100)
