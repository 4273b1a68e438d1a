"""Charts as SVG, the same bytes for the same data. They are sized to stay legible on a phone."""

import io
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from cloneward.evaluation.findings import Reading, grouped, strongest
from cloneward.evaluation.wording import plain
from cloneward.reporting.tables.attacks import CLASSES_LISTED, AttackTables
from cloneward.settings import format_count

_INK, _MUTED, _RULE = "#1c2330", "#5d6675", "#e3e6eb"
_COLOURS = ("#1f5fa8", "#d55e00", "#00876c", "#a23b8f", "#b58a00", "#3fa7d6", "#5d6675")
_RULER: dict[str, Any] = {"color": _INK, "linewidth": 0.9, "linestyle": (0, (4, 3))}
_MOST_LINES, _MOST_TRACES = 14, 4
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "cloneward", "text.parse_math": False, "text.color": _INK}


class Series(NamedTuple):
    """A series is one line of a chart."""

    name: str
    x: Sequence[float]
    y: Sequence[float]
    spread: Sequence[float] = ()
    """Half the height of a band around the line."""
    style: int | None = None
    """Keeps one name's colour across charts. By default, its place in the list."""


class _Key(NamedTuple):
    name: str
    colour: str
    dashed: bool

    @classmethod
    def of(cls, name: str, place: int) -> "_Key":
        return cls(name, _COLOURS[place % len(_COLOURS)], dashed=place // len(_COLOURS) % 2 == 1)


class Chart(NamedTuple):
    """A chart is a drawing with the text that goes around it."""

    title: str
    svg: str
    """A whole SVG file."""
    legend: Sequence[_Key] = ()
    """For the page to set as text, which wraps and takes any script."""
    note: str = ""

    @property
    def inline(self) -> Markup:
        """The SVG as an element of an HTML page, which needs no prologue, namespaces or group names."""
        svg = re.sub(r'(?<=<g) id="[^"]*"', "", self.svg[self.svg.index("<svg") :])
        opening, rest = svg.split(">", 1)
        return Markup(re.sub(r' xmlns(:\w+)?="[^"]*"', "", opening) + ">" + rest)


def line_chart(
    series: Sequence[Series],
    *,
    title: str = "",
    x_label: str = "Queries",
    y_label: str,
    log_x: bool = False,
    shares: bool = False,
    level: tuple[str, float] | None = None,
    note: str = "",
    standalone: bool = False,
) -> Chart:
    """Draw lines. `shares` shows y as 0 to 100%, and `level` is a named line across the chart.

    With `standalone` the title and legend are drawn into the SVG, for use as a file of its own.
    """
    legend = [_Key.of(line.name, at if line.style is None else line.style) for at, line in enumerate(series)]
    with _canvas(x_label, y_label, shares) as axes:
        for line, key in zip(series, legend, strict=True):
            x, y = [math.nan if log_x and x <= 0 else x for x in line.x], np.array(line.y)
            if any(line.spread):
                axes.fill_between(x, y - line.spread, y + line.spread, color=key.colour, alpha=0.15, lw=0)
            marker = "o" if len(x) <= 20 else ""
            axes.plot(x, y, "--" if key.dashed else "-", color=key.colour, marker=marker, markersize=3)
        if level:
            legend.append(_Key(level[0], _INK, dashed=True))
            axes.axhline(level[1], **_RULER)
        if log_x and axes.dataLim.x1 > 0:
            axes.set_xscale("log")
            decades = math.log10(axes.dataLim.x1 / axes.dataLim.x0)
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 2.5 else (1,)))
            axes.minorticks_off()
        else:
            axes.locator_params("x", integer=True)
        axes.xaxis.set_major_formatter(lambda x, _: format_count(round(x)))
        if standalone:
            axes.set_title(plain(title), loc="left")
            names = [plain(key.name) for key in legend]
            axes.legend(axes.lines, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return Chart(title, _svg(axes, tight=standalone), () if standalone else legend, note)


def curve_charts(attacks: AttackTables) -> Iterator[Chart]:
    """Chart the clones of one target against their queries, once for each answer mode."""
    reading, ranked = attacks.reading, sorted(attacks.best, key=lambda group: -(group.score or 0))
    # A style belongs to an attack, whatever the target and the treatment.
    styles = list(dict.fromkeys(run.method for run in reading.result.runs))
    for sees, drawn in sorted(grouped(ranked, lambda group: group.sees).items(), reverse=True):
        series = []
        for group in drawn[:_MOST_LINES]:
            queries, scores, spreads = zip(*group.curve, strict=True)
            name, style = attacks.name(group), styles.index(group.first.method)
            series.append(Series(name, queries, scores, [spread or 0 for spread in spreads], style))
        yield line_chart(
            series,
            title=f"{attacks.title}, {sees}" if attacks.title else sees.capitalize(),
            y_label=f"Clone {reading.measure}",
            log_x=True,
            shares=True,
            level=("your model", reading.reference) if reading.data.labelled else None,
            note=f"The strongest {_MOST_LINES} of {len(drawn)}." if len(drawn) > _MOST_LINES else "",
        )


def trace_charts(attacks: AttackTables) -> Iterator[Chart]:
    """Chart a few of the methods' own measures, each from its first seed: losses, then what moved most."""
    lines: dict[tuple[str, str], list[Series]] = defaultdict(list)
    for group in attacks.best:
        run = group.finished[0]
        for measure in dict.fromkeys(name for row in run.trace for name in row if name != "queries"):
            if len(rows := [row for row in run.trace if measure in row]) > 1:
                name = f"{attacks.name(group)}, {group.sees}"
                series = Series(name, [row["queries"] for row in rows], [row[measure] for row in rows])
                lines[run.variant, measure.replace("_", " ")].append(series)
    moved = {key: max(series[0].y) - min(series[0].y) for key, series in lines.items()}
    for variant, measure in sorted(lines, key=lambda key: ("loss" not in key[1], -moved[key]))[:_MOST_TRACES]:
        shown, title = lines[variant, measure][:_MOST_LINES], f"{variant}: {measure}"
        yield line_chart(shown, title=title, y_label=measure.capitalize())


def class_chart(attacks: AttackTables) -> Chart | None:
    """Chart all classes at once, if a table cannot list them."""
    series, data = [], attacks.reading.data
    for heading, scores in attacks.class_scores().items():
        falling = sorted((score for score in scores if score is not None), reverse=True)
        series.append(Series(heading, range(1, len(falling) + 1), falling))
    if not series or len(data.class_names) <= CLASSES_LISTED:
        return None
    title, y_label = attacks.title, "Accuracy" if data.labelled else "Fidelity"
    return line_chart(series, title=title, x_label="Classes, best first", y_label=y_label, shares=True)


def trade_off_chart(reading: Reading) -> Chart | None:
    """Chart each target's best clones against what honest users get from it."""
    score, drop = reading.measure, reading.settings.get("max_accuracy_drop")
    note = "Lower right is better. A solid mark is a thief with no real images, a hollow one with some."
    legend: list[_Key] = []
    with _canvas(f"Honest {score}", f"Best clone's {score}", shares=True) as axes:
        for target in reading.result.targets:
            dot, ring = (strongest(reading.against(target.defense, real_images=has)) for has in (False, True))
            if dot is None:
                continue
            legend.append(key := _Key.of(target.name, len(legend)))
            x, marker = reading.score(target), "s" if key.dashed else "o"
            axes.plot(x, fmean(dot.scores), marker, color=key.colour)
            if ring:
                axes.plot(x, fmean(ring.scores), marker, color=key.colour, fillstyle="none")
        if len(legend) < 2:
            return None
        if len(legend) > len(_COLOURS):
            note += " A dotted name has square marks."
        if reading.data.labelled and drop is not None:
            axes.axvline(reading.reference - drop / 100, **_RULER)
            note += " The dashed line is the accuracy limit, which is judged on validation images."
        axes.locator_params("x", nbins=4)
        axes.xaxis.set_major_formatter(lambda x, _: f"{100 * x:.4g}%")
        return Chart(f"Clone {score} against honest {score}", _svg(axes), legend, note)


@contextmanager
def _canvas(x_label: str, y_label: str, shares: bool) -> Iterator[Axes]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The reader's browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        # Fixed margins: a layout engine would draw each chart twice.
        axes = Figure(figsize=(4.6, 3.0)).add_axes((0.15, 0.16, 0.81, 0.81), axisbelow=True)
        axes.set_xlabel(plain(x_label), color=_MUTED)
        axes.set_ylabel(plain(y_label), color=_MUTED)
        axes.spines[["left", "right", "top"]].set_visible(False)
        axes.tick_params(length=0, pad=7, colors=_MUTED)
        axes.grid(color=_RULE)
        axes.locator_params(nbins=5, steps=[1, 2, 5, 10])  # few ticks have few digits, which leaves room
        if shares:
            axes.set(ylim=(0, 1.03), yticks=[0, 0.25, 0.5, 0.75, 1])
            axes.yaxis.set_major_formatter("{x:.0%}")
        yield axes


def _svg(axes: Axes, tight: bool = False) -> str:
    stream, no_metadata = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(stream, format="svg", metadata=no_metadata, bbox_inches="tight" if tight else None)
    return stream.getvalue()
