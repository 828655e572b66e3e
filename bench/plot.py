"""Draws the distribution of the headline's latencies."""

from pathlib import Path

from matplotlib.figure import Figure

from bench.samples import Samples
from bench.template import BASE, TEMPLATE

_LINES = {
    f"{BASE}: create": "base: until running",
    f"{BASE}: create + true": "base: until true returns",
    f"{TEMPLATE}: create": "Template: until running",
    f"{TEMPLATE}: create + true": "Template: until true returns",
}


def draw(samples: Samples, title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, label in _LINES.items():
        axes.ecdf(values := samples.values(name), label=f"{label} (n={len(values)})")
    axes.set(xlabel="Milliseconds", ylabel="Share of samples", title=title)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
