"""The pictures of the performance page."""

from collections import defaultdict

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from . import model, rivals, studies, summary
from .isolation import Record
from .suite import QWEN3, SUITE
from .summary import FLOOR, OURS, PINNED, TRITON

_BLUE, _RED, _GREY = "#0b5cad", "#c62828", "#666666"
_OTHERS = (
    *("#e69f00", "#009e73", "#7b52ab", "#a6a600", "#56b4e9"),
    *("#cc79a7", "#8c564b", "#333333", "#d55e00", "#00a0a0"),
)
_OWN_STYLES: dict[str, Record] = {
    OURS: {"color": _BLUE, "linewidth": 2.6, "marker": "o", "zorder": 3},
    FLOOR: {"color": _GREY, "linestyle": "--"},
}
Curves = dict[str, dict[float, float]]  # by name: y by x


def _figure(height: float) -> Figure:
    return Figure(figsize=(8.5, height), dpi=110, layout="constrained")


def _dress(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set(xlabel=x, ylabel=y)
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)


def _short(count: float) -> str:
    return f"{count / 1024:g}K" if count >= 1024 else f"{count:g}"


def _draw(axes: Axes, curves: Curves) -> None:
    """On a logarithmic x axis. A rival has one colour in every picture."""
    others = sorted(rivals.NAMES) if rivals.NAMES & curves.keys() else []
    others += [name for name in curves if name not in (*others, *_OWN_STYLES)]
    for name, points in curves.items():
        style = _OWN_STYLES.get(name)
        if style is None:
            style = {"color": _OTHERS[others.index(name) % len(_OTHERS)], "marker": "."}
        axes.plot(list(points), list(points.values()), label=name, **style)
    ticks = sorted({x for points in curves.values() for x in points})
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(_short, ticks))
    axes.set_xticks([], minor=True)


def _logarithmic_y(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())


def context(survey: Record) -> Figure:
    curves: Curves = defaultdict(dict)
    for case in SUITE:
        if case.shape == QWEN3 and not case.family and case.name in survey["cases"]:
            for name, us in summary.times(survey["cases"][case.name]).items():
                if name not in (PINNED, TRITON):
                    curves[name][case.lens[0]] = us
    figure = _figure(4.4)
    axes = figure.subplots()
    _draw(axes, curves)
    _logarithmic_y(axes)
    title = f"One request, {QWEN3.q_heads} query and {QWEN3.kv_heads} KV heads, {survey['device']}"
    _dress(axes, title, "context (tokens)", "microseconds a call (lower is better)")
    axes.legend(frameon=False, title="* on an unpaged copy", alignment="left")
    return figure


def speed_ups(survey: Record) -> Figure:
    found = {name: gain for name, case in survey["cases"].items() if (gain := summary.gain(case))}
    figure = _figure(1.2 + 0.2 * len(found))
    axes = figure.subplots()
    colours = [_BLUE if gain >= 1 else _RED for gain in found.values()]
    bars = axes.barh(list(found), [gain - 1 for gain in found.values()], left=1, color=colours)
    axes.bar_label(bars, list(map(summary.factor, found.values())), padding=3, fontsize=8)
    axes.axvline(1, color=_GREY, linewidth=1)
    low, high = min([1, *found.values()]), max([1.1, *found.values()])
    axes.set_xlim(low - (high - low) / 10, high + (high - low) / 10)
    axes.set_ylim(len(found), -1)
    axes.tick_params(axis="y", labelsize=8.5)
    title = f"xsplit against the best rival of each case, {survey['device']}"
    _dress(axes, title, "speed-up (red: xsplit is slower)", "")
    axes.grid(False, axis="y")
    return figure


def split_sweep(report: Record) -> Figure:
    sweeps = studies.cases_of(report, "split_counts")
    families: dict[str, Curves] = defaultdict(dict)
    for case, us in sweeps.items():
        if tuned := us.get(studies.TUNED):
            points: dict[float, float] = {int(n): us[n] / tuned for n in us if n.isdigit()}
            families[case.partition("-")[0]][case] = points
    figure = _figure(4.2)
    panels = figure.subplots(1, max(1, len(families)), sharey=True, squeeze=False)[0]
    for axes, (family, curves) in zip(panels, families.items(), strict=False):
        _draw(axes, curves)
        _logarithmic_y(axes)
        powers = [n for n in studies.COUNTS if n.bit_count() == 1]
        axes.set_xticks(powers, map(str, powers))
        axes.axhline(1, color=_BLUE, linewidth=2, label=studies.TUNED, zorder=1)
        _dress(axes, f"{family}, {report['device']}", "forced splits (1 is unsplit)", "")
        axes.legend(frameon=False, fontsize=9)
    panels[0].set_ylabel("time over the tuned policy's")
    return figure


def model_steps(report: Record) -> Figure:
    batches: dict[int, Curves] = defaultdict(lambda: defaultdict(dict))
    for step in report["cases"].values():
        for name, speed in model.speeds(step).items():
            batches[step["batch"]][name][step["context"]] = speed
    figure = _figure(4.2)
    panels = figure.subplots(1, max(1, len(batches)), squeeze=False)[0]
    for axes, (batch, curves) in zip(panels, batches.items(), strict=False):
        _draw(axes, curves)
        axes.set_ylim(bottom=0)
        _dress(axes, f"Batch {batch}, {report['device']}", "context (tokens)", "")
    panels[0].set_ylabel("tokens a second (higher is better)")
    panels[0].legend(frameon=False, fontsize=9, loc="lower left")
    return figure
