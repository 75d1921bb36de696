"""Write docs/models.md's table and chart from the manifest and objdet/zoo/times.json, and draw
the chart of docs/performance.md from that page's first table.

python -m benchmarks.zoo --photos FOLDER
python -m benchmarks.pages
"""

import json
import math
import re
from pathlib import Path

import objdet
from benchmarks.zoo import YOLO_AP, YOLO_TIMES
from objdet.zoo.times import measured_times

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "models.md"
TIMES = measured_times()
_TESTED_WITH = {"published weights": "the published file", "seeded weights": "stand-in weights"}
_TABLE = re.compile(r"^\| Model \| Box AP .*?\n(?!\|)", re.DOTALL | re.MULTILINE)
# Families that come in sizes, by the field of their AP and the start of their names.
_FAMILIES = {
    "box_ap": {
        r"rf_detr_(?!seg)": "RF-DETR",
        "dfine_": "D-FINE",
        "rt_detr_v2_": "RT-DETRv2",
        r"rtmdet_(?!ins)": "RTMDet",
    },
    "mask_ap": {"rf_detr_seg_": "RF-DETR-Seg", "rtmdet_ins_": "RTMDet-Ins", "yolact_": "YOLACT"},
}
_ALSO_NAMED = "detr_resnet50", "mask_rcnn_resnet50_v2_torchvision", "mask_rcnn_swin_tiny_mmdet"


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

    figure, panels = pyplot.subplots(1, 2, figsize=(14, 7), layout="constrained")
    for axes, field, title in zip(panels, _FAMILIES, ("Boxes", "Masks"), strict=True):
        points = _plot_zoo(axes, field) + _plot_yolo26(axes, masks=field == "mask_ap")
        axes.set(title=title, xscale="log", xlim=(12, 1500), ylabel="Published COCO AP")
        axes.set_xlabel("Milliseconds an image on two CPU cores, with the faster backend")
        axes.set_xticks(ticks := [20, 50, 100, 200, 500, 1000], map(str, ticks))
        axes.minorticks_off()
        axes.grid(alpha=0.25)
        axes.legend(loc="upper left", fontsize=8)
        _label(axes, points)
    figure.savefig(path, dpi=90)


def _plot_zoo(axes, field):
    """Returns the points to name."""
    aps = {e.name: ap for e in objdet.list_models() if (ap := getattr(e, field))}
    ms = {name: min(TIMES[name].get(who, math.inf) for who in ("core", "openvino")) for name in aps}
    points, others, in_int8 = [], set(aps), []
    for colour, (start, family) in enumerate(_FAMILIES[field].items()):
        names = sorted((name for name in aps if re.match(start, name)), key=aps.get)
        line = "o" if family == "YOLACT" else "o-"
        axes.plot([*map(ms.get, names)], [*map(aps.get, names)], f"C{colour}{line}", label=family)
        points += [(ms[n], aps[n], re.sub(f"^{start}|_mmdet", "", n), f"C{colour}") for n in names]
        in_int8 += [(TIMES[n]["int8"], aps[n], f"C{colour}") for n in names if "int8" in TIMES[n]]
        others -= set(names)
    x, y, colours = zip(*in_int8, strict=True)
    axes.scatter(x, y, facecolors="none", edgecolors=colours, label="In int8 (at fp32's AP)")
    axes.plot(
        [*map(ms.get, others)], [*map(aps.get, others)], ".", c="0.6", label="Other zoo models"
    )
    return points + [(ms[name], aps[name], name, "0.4") for name in _ALSO_NAMED if name in others]


def _plot_yolo26(axes, masks):
    times = json.loads(YOLO_TIMES.read_text())
    aps = {name: ap for name, ap in YOLO_AP.items() if name.endswith("-seg") == masks}
    for who, style, label in [
        ("peer", "kx:", "YOLO26 in Ultralytics"),
        ("exported peer", "ks--", "YOLO26, its OpenVINO export"),
    ]:
        axes.plot([times[name][who] for name in aps], list(aps.values()), style, label=label)
    return [(times[name]["exported peer"], ap, name, "k") for name, ap in aps.items()]


def _label(axes, points):
    """Each name goes to the nearest place beside its point that no other name has taken."""
    axes.figure.draw_without_rendering()
    taken = [axes.annotate("o", (x, y), ha="center", va="center", alpha=0) for x, y, *_ in points]
    taken = [mark.get_window_extent().padded(-1) for mark in taken]
    for x, y, name, colour in sorted(points, key=lambda point: -point[1]):
        places = [(dx, dy) for dx in (7, -7, 40, -40) for dy in (0, 9, -9, 18, -18)]
        for dx, dy in sorted(places, key=lambda place: abs(place[0]) + abs(place[1])):
            style = {"textcoords": "offset points", "fontsize": 8, "va": "center", "color": colour}
            style["ha"] = "left" if dx > 0 else "right"
            trial = axes.annotate(name, (x, y), (dx, dy), **style)
            extent = trial.get_window_extent()
            trial.remove()
            is_inside = axes.bbox.x0 < extent.x0 and extent.x1 < axes.bbox.x1
            if is_inside and not extent.count_overlaps(taken):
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
