"""Write docs/models.md's table and chart from the manifest and objdet/zoo/times.json, and draw
the chart of docs/performance.md from that page's first table.

python -m benchmarks.speed MODEL ... --contenders ... --save objdet/zoo/times.json
python -m benchmarks.pages
"""

import re
from pathlib import Path

import objdet
from objdet.zoo.times import measured_times

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "models.md"
TIMES = measured_times()
_TESTED_WITH = {"published weights": "the published file", "seeded weights": "stand-in weights"}
_TABLE = re.compile(r"^\| Model \| Box AP .*?\n(?!\|)", re.DOTALL | re.MULTILINE)
_MARKERS = {"Apache-2.0": "o", "MIT": "s", "BSD-3-Clause": "D", "CC BY-SA 3.0": "^"}


def table():
    lines = [
        "| Model | Box AP | Mask AP | ms | With OpenVINO | Peer | Weights' licence | Tested with |",
        "|---|--:|--:|--:|--:|--:|---|---|",
    ]
    for entry in objdet.list_models():
        times = [TIMES.get(entry.name, {}).get(name) for name in ("core", "openvino", "peer")]
        cells = [f"[`{entry.name}`]({entry.source.url})", entry.box_ap, entry.mask_ap, *times]
        cells += [entry.licence, _TESTED_WITH[entry.checked]]
        lines.append(f"| {' | '.join(str(cell or '') for cell in cells)} |")
    return "\n".join(lines) + "\n"


def with_table(page):
    return _TABLE.sub(lambda _: table(), page)


def chart(path):
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(14, 7.5), layout="constrained")
    for axes, field, title in zip(panels, ("box_ap", "mask_ap"), ("Boxes", "Masks"), strict=True):
        points = []
        for colour, (licence, marker) in enumerate(_MARKERS.items()):
            own = [
                (min(ms for who, ms in TIMES[e.name].items() if who != "peer"), ap, e.name)
                for e in objdet.list_models()
                if e.licence == licence and (ap := getattr(e, field)) and e.name in TIMES
            ]
            if own:
                times, aps, _ = zip(*own, strict=True)
                axes.scatter(times, aps, marker=marker, color=f"C{colour}", label=licence)
            points += own
        axes.set(title=title, xscale="log", xlim=(30, 5000), ylabel="Published COCO AP")
        axes.set_xlabel("Milliseconds an image on two CPU cores, with the faster backend")
        axes.set_xticks(ticks := [50, 100, 200, 500, 1000], map(str, ticks))
        axes.minorticks_off()
        axes.grid(alpha=0.25)
        axes.legend(title="Weights' licence", loc="lower right")
        _label(axes, points)
    figure.savefig(path, dpi=90)


def _label(axes, points):
    """Each name goes to the nearest place, right of its point, that no other name has taken."""
    axes.figure.draw_without_rendering()
    taken = [axes.annotate("o", (x, y), ha="center", va="center", alpha=0) for x, y, _ in points]
    taken = [mark.get_window_extent().padded(-1) for mark in taken]
    for x, y, name in sorted(points, key=lambda point: -point[1]):
        places = [(dx, dy) for dx in (7, -7, 40, -40) for dy in (0, 9, -9, 18, -18)]
        for dx, dy in sorted(places, key=lambda place: abs(place[0]) + abs(place[1])):
            style = {"textcoords": "offset points", "fontsize": 8, "va": "center"}
            style["ha"] = "left" if dx > 0 else "right"
            trial = axes.annotate(name, (x, y), (dx, dy), **style)
            extent = trial.get_window_extent()
            trial.remove()
            if not extent.count_overlaps(taken) and extent.x0 > axes.bbox.x0:
                break
        taken.append(extent)
        line = {"arrowstyle": "-", "color": "0.7", "lw": 0.6, "relpos": (int(dx < 0), 0.5)}
        axes.annotate(name, (x, y), (dx, dy), arrowprops=line, **style)


def speed_chart(path):
    from matplotlib import pyplot

    page = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    lines = re.search(r"^\|.*?\n(?!\|)", page, re.DOTALL | re.MULTILINE)[0].splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    figure, panels = pyplot.subplots(1, len(header) - 1, figsize=(13, 3), layout="constrained")
    for column, axes in enumerate(panels, start=1):
        cells = [row[column] for row in rows]
        colours = ["C0" if row[0].startswith("objdet") else "0.7" for row in rows]
        times = [int(cell.split()[0].replace(",", "")) for cell in cells]
        axes.bar_label(axes.barh([row[0] for row in rows], times, color=colours), cells, padding=3)
        axes.set(title=header[column], xlim=(0, 1.6 * max(times)), xticks=[], xlabel="ms an image")
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(left=False, labelleft=column == 1)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    chart(ROOT / "docs" / "images" / "models.png")
    speed_chart(ROOT / "docs" / "images" / "speed.png")
