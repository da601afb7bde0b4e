"""A profile as one HTML page. It has no scripts and loads nothing, and every name from the model is escaped."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING

from strida.tools.units import amount, duration, shape_text

if TYPE_CHECKING:
    from strida.tools.profiling import Profile, Step

_HOT_SPOTS = 15
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 520, 12, 270  # the edges of a chart's plot
_ROW, _SPINE = 24, 130  # in the graph: the height of a step, and where the dots lie

_STYLE = """
:root { color-scheme: light dark; --accent: #d9622b; --line: #8884 }
body { font: 14px/1.5 system-ui, sans-serif; max-width: 1120px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em; overflow-wrap: anywhere } h2 { font-size: 1.15em; margin: 1.6em 0 0 }
p { margin: .2em 0 .8em; opacity: .75 } a { color: inherit }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: 3px 8px; border-bottom: 1px solid var(--line); text-align: right; white-space: nowrap }
th:nth-child(n+6), td:nth-child(n+6) { text-align: left }
td:last-child { white-space: normal; overflow-wrap: anywhere; min-width: 20em }
.share { background: linear-gradient(to right, #d9622b66 var(--share), transparent 0); min-width: 6em }
.charts { display: flex; flex-wrap: wrap; gap: 0 2em } .charts section { flex: 1 1 420px }
.wide { overflow-x: auto }
svg text { fill: currentColor; font-size: 12px }
.grid { stroke: var(--line) } .edge { fill: none; stroke: #888; stroke-width: 1.2 }
.dot { fill: var(--accent); fill-opacity: .65 } .area { fill: var(--accent); fill-opacity: .45 }
g:target text, g:hover > text { fill: var(--accent); font-weight: bold }
"""


def page(profile: Profile, title: str) -> str:
    flops = sum(step.flops for step in profile.steps)
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title><style>{_STYLE}</style>
<h1>{escape(title)}</h1>
<p>{len(profile.steps)} steps, {duration(profile.seconds)}, {flops / 1e9:.3g} GFLOP</p>
<h2>Hot spots</h2><div class="wide">{_hot_spots(profile)}</div>
<div class="charts">
<section><h2>Roofline</h2><p>The roof is the best rates that any step reached. Larger dots take longer.</p>
{_roofline(profile)}</section>
<section><h2>Memory over time</h2><p>Intermediate results and outputs, without the weights.</p>
{_memory(profile)}</section>
</div>
<h2>Fused graph</h2><p>The steps in running order. A line joins a step to a later one that reads its result.</p>
<div class="wide">{_graph(profile)}</div>
</html>
"""


def _caption(number: int, step: Step) -> str:
    return f"#{number} {step.kind} {shape_text(step.shape)} {', '.join(step.nodes)}"


def _hot_spots(profile: Profile) -> str:
    headings = ["Step", "Time", "Share", "GFLOP/s", "GB/s", "Kernel", "Shape", "Nodes"]
    rows = [f"<tr>{''.join(f'<th>{heading}</th>' for heading in headings)}</tr>"]
    for number, step in profile.hot_spots()[:_HOT_SPOTS]:
        share = f"{profile.share_of(step):.1%}"
        rates = f"{step.gflops_per_second:.1f}", f"{step.gigabytes_per_second:.1f}"
        cells = (*rates, step.kind, shape_text(step.shape), ", ".join(step.nodes))
        rows.append(
            f'<tr><td><a href="#step{number}">#{number}</a></td><td>{duration(step.seconds)}</td>'
            f'<td class="share" style="--share: {share}">{share}</td>'
            f"{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>"
        )
    return f"<table>{''.join(rows)}</table>"


class _Axis:
    """Places values between two edges of a chart. The first and last tick lie on the edges."""

    def __init__(
        self, ticks: Sequence[float], edges: tuple[int, int], label: Callable[[float], str], logarithmic: bool = False
    ) -> None:
        self.ticks, self.edges, self.label = ticks, edges, label
        self.scale: Callable[[float], float] = math.log10 if logarithmic else float

    @classmethod
    def decades(cls, values: Sequence[float], edges: tuple[int, int]) -> _Axis:
        powers = range(math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 2)
        return cls([10.0**power for power in powers], edges, "{:g}".format, logarithmic=True)

    @classmethod
    def quarters(cls, most: float, edges: tuple[int, int], label: Callable[[float], str]) -> _Axis:
        return cls([(most or 1) * quarter / 4 for quarter in range(5)], edges, label)

    def __call__(self, value: float) -> float:
        low, high, (start, end) = self.scale(self.ticks[0]), self.scale(self.ticks[-1]), self.edges
        return round(start + (end - start) * (self.scale(value) - low) / (high - low), 1)


def _chart(x: _Axis, y: _Axis, x_title: str, y_title: str, marks: Iterable[str]) -> str:
    parts = [
        f'<path class="grid" d="M{x(tick)} {_TOP}V{_BOTTOM}"/>'
        f'<text x="{x(tick)}" y="{_BOTTOM + 16}" text-anchor="middle">{x.label(tick)}</text>'
        for tick in x.ticks
    ]
    parts += [
        f'<path class="grid" d="M{_LEFT} {y(tick)}H{_RIGHT}"/>'
        f'<text x="{_LEFT - 6}" y="{y(tick) + 4}" text-anchor="end">{y.label(tick)}</text>'
        for tick in y.ticks
    ]
    parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 36}" text-anchor="middle">{x_title}</text>')
    parts.append(f'<text transform="translate(14 {_BOTTOM / 2}) rotate(-90)" text-anchor="middle">{y_title}</text>')
    return f'<svg viewBox="0 0 {_RIGHT + 30} {_BOTTOM + 44}">{"".join([*parts, *marks])}</svg>'


def _dot(profile: Profile, number: int, x: float, y: float) -> str:
    step = profile.steps[number]
    radius = min(2 + 2.5 * math.sqrt(profile.share_of(step) * len(profile.steps)), _ROW / 2)
    hint = escape(f"{_caption(number, step)}: {duration(step.seconds)}")
    circle = f'<circle class="dot" cx="{x}" cy="{y}" r="{radius:.1f}"><title>{hint}</title></circle>'
    return f'<a href="#step{number}">{circle}</a>'


def _roofline(profile: Profile) -> str:
    points = {
        number: (step.flops / step.bytes_moved, step.gflops_per_second)
        for number, step in enumerate(profile.steps)
        if step.flops and step.bytes_moved and step.seconds
    }
    if not points:
        return "<p>No step does arithmetic.</p>"
    intensities, rates = zip(*points.values(), strict=True)
    peak, bandwidth = max(rates), max(step.gigabytes_per_second for step in profile.steps)
    x, y = _Axis.decades(intensities, (_LEFT, _RIGHT)), _Axis.decades(rates, (_BOTTOM, _TOP))
    first = max(x.ticks[0], y.ticks[0] / bandwidth)  # where the slope enters the chart
    ridge = max(first, peak / bandwidth)
    roof = f"M{x(first)} {y(min(peak, first * bandwidth))}L{x(ridge)} {y(peak)}H{_RIGHT}"
    legend = f"{peak:.3g} GFLOP/s, {bandwidth:.3g} GB/s"
    marks = [
        f'<path class="edge" d="{roof}"/>',
        f'<text x="{_RIGHT - 6}" y="{_BOTTOM - 8}" text-anchor="end">Roof: {legend}</text>',
        *(_dot(profile, number, x(intensity), y(rate)) for number, (intensity, rate) in points.items()),
    ]
    return _chart(x, y, "FLOP per byte", "GFLOP/s", marks)


def _memory(profile: Profile) -> str:
    spans = [(event.seconds, event.live_bytes) for event in profile.timeline if event.live_bytes is not None]
    if not spans:
        return "<p>No kernel ran.</p>"
    x = _Axis.quarters(sum(seconds for seconds, _ in spans), (_LEFT, _RIGHT), duration)
    y = _Axis.quarters(max(size for _, size in spans), (_BOTTOM, _TOP), amount)
    outline, now = [f"M{_LEFT} {_BOTTOM}"], 0.0
    for seconds, size in spans:
        now += seconds
        outline.append(f"V{y(size)}H{x(now)}")
    return _chart(x, y, "Time in kernels", "", [f'<path class="area" d="{"".join(outline)}V{_BOTTOM}Z"/>'])


def _graph(profile: Profile) -> str:
    """The steps in a column, with arcs to the left, which stays readable at any number of steps."""
    edges, rows, longest = [], [], 0
    for number, step in enumerate(profile.steps):
        y = _ROW * (number + 0.5)
        for feeder in step.feeders:
            start, bulge = _ROW * (feeder + 0.5), _SPINE - 24 * math.log2(min(abs(number - feeder), 128) or 1)
            edges.append(f'<path class="edge" d="M{_SPINE} {start}C{bulge:.0f} {start} {bulge:.0f} {y} {_SPINE} {y}"/>')
        caption = _caption(number, step)
        longest = max(longest, len(caption))
        rows.append(
            f'<g id="step{number}">{_dot(profile, number, _SPINE, y)}'
            f'<text x="{_SPINE + 70}" y="{y + 4}" text-anchor="end">{duration(step.seconds)}</text>'
            f'<text x="{_SPINE + 84}" y="{y + 4}">{escape(caption)}</text></g>'
        )
    width, height = _SPINE + 84 + 7 * longest, _ROW * len(rows)
    return f'<svg width="{width}" height="{height}">{"".join(edges + rows)}</svg>'
