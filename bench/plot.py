"""Draws the distribution of create's latency."""

from pathlib import Path

from matplotlib.figure import Figure

from bench.create import RUNSC
from bench.samples import Samples

_LINES = {
    "warm_pool: create": "Warm pool: until running",
    "warm_pool: create + true": "Warm pool: until true returns",
    RUNSC: RUNSC,
    "base_snapshot: create + true": "Base snapshot: until true returns",
}
_TICKS_MS = (10, 20, 50, 100, 200, 500)


def draw(samples: Samples, title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, label in _LINES.items():
        axes.ecdf(values := samples.values(name), label=f"{label} (n={len(values)})")
    axes.set(xscale="log", xlabel="Milliseconds", ylabel="Share of samples", title=title)
    axes.set_xticks(_TICKS_MS, map(str, _TICKS_MS))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
