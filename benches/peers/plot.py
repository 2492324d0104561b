"""Draws bus bandwidth against size: plot.py TIMES.json FILE.svg

It has a panel for one host and one for two, with every contender that has times there. It needs matplotlib, which
`install` puts beside PyTorch.
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from jobs import SIZES, Job, case_label, typical
from rows import ONE_HOST, TCP

PANELS = {"2 ranks on one host": ONE_HOST.layout, "2 hosts over TCP (network namespaces)": TCP.layout}
# Mid-tones on no background, which show on light and on dark pages. Markers tell the lines apart without colour.
INK = "#7d8590"
LINES = {
    "communicator": ("Sirtaki", "#e8590c", "o"),
    "openmpi4": ("Open MPI 4.1", "#2f81f7", "s"),
    "openmpi5": ("Open MPI 5.0", "#12a5b8", "D"),
    "mpich": ("MPICH", "#2ea043", "^"),
    "intelmpi": ("Intel MPI", "#a371f7", "v"),
    "horovod": ("Horovod", "#db61a2", "P"),
    "gloo": ("gloo", "#b08800", "X"),
}
STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 11,
    "svg.fonttype": "none",
    "svg.hashsalt": "sirtaki",
}


def main() -> None:
    times = json.loads(Path(sys.argv[1]).read_text())
    panels = {title: layout for title, layout in PANELS.items() if typical(times, Job("communicator", layout=layout))}
    if not panels:
        sys.exit("there is nothing to draw without the row `sizes` or `tcp`")
    plt.style.use(STYLE)
    figure, grid = plt.subplots(
        1, len(panels), figsize=(1 + 4.5 * len(panels), 4.2), squeeze=False, layout="constrained"
    )
    legend = {}
    for axes, (title, layout) in zip(grid[0], panels.items()):
        for contender, (label, colour, marker) in LINES.items():
            if cases := typical(times, Job(contender, layout=layout)):
                bandwidths = [size * layout.bus_factor / cases[str(size)] / 1e3 for size in SIZES]
                width = 3 if contender == "communicator" else 1.3
                (legend[label],) = axes.plot(SIZES, bandwidths, color=colour, marker=marker, ms=3 + width, lw=width)
        axes.set(title=title, xscale="log", xlabel="Size of an f32 allreduce", ylabel="Bus bandwidth, GB/s", ylim=0)
        axes.set_xticks(SIZES[::2], [case_label(str(size)) for size in SIZES[::2]])
        axes.minorticks_off()
        axes.grid(axis="y", color=INK, alpha=0.25)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3 * len(panels), frameon=False)
    figure.savefig(sys.argv[2], format="svg", transparent=True, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
