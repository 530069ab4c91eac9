"""Small plots as inline SVG. A plotting library would outweigh the rest of the install."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from qdiff.reports.html.page import Content, tag

SERIES = tuple(f"series-{index}" for index in range(6))  # Colours; also "muted", "good" and "bad".


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    log: bool = False
    ticks: Sequence[tuple[float, str]] = ()

    @classmethod
    def linear(cls, label: str, values: Iterable[float], integers: bool = False) -> "Axis":
        """An axis around the finite values, with round ticks."""
        finite = [float(x) for x in values if math.isfinite(x)] or [0.0]
        low, high = min(finite), max(finite)
        rough = max((high - low) / 6 or abs(high) or 1.0, 1.0 if integers else 0.0)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * m for m in (1, 2, 5, 10) if power * m >= rough)
        margin = max((high - low) / 50, 0.5 if integers else 0.0) or step
        low, high = low - margin, high + margin
        marks = range(math.ceil(low / step), math.floor(high / step) + 1)
        return cls(label, low, high, ticks=[(i * step, f"{i * step:g}") for i in marks])

    @classmethod
    def logarithmic(cls, label: str, values: Iterable[float]) -> "Axis":
        """Whole decades around the positive values. Zero is drawn at the lower end."""
        powers = [math.log10(x) for x in values if 0 < x < math.inf] or [0.0]
        low = math.floor(min(powers))
        high = max(math.ceil(max(powers)), low + 1)
        marks = range(high, low - 1, -math.ceil((high - low) / 6))
        ticks = [(10.0**i, f"{10.0**i:g}" if -3 <= i <= 3 else f"1e{i}") for i in marks]
        return cls(label, 10.0**low, 10.0**high, True, ticks)

    @classmethod
    def categories(cls, names: Sequence[str], label: str = "") -> "Axis":
        """Name i is at the value i. On the y axis the first is at the top."""
        return cls(label, len(names) - 0.5, -0.5, ticks=list(enumerate(names)))

    def fraction(self, value: float) -> float:
        """Where a value lies, from 0 to 1. NaN is drawn at the upper end, with infinity."""
        if math.isnan(value):
            return 1.0
        if self.log:
            share = math.log(max(value, self.low) / self.low) / math.log(self.high / self.low)
        else:
            share = (value - self.low) / (self.high - self.low)
        return min(max(share, 0.0), 1.0)


class Plot:
    """Add marks, then `render`. A mark's `title` shows when the pointer rests on it."""

    def __init__(self, x: Axis, y: Axis, height: int = 240, width: int = 920) -> None:
        self.x, self.y, self.width, self.height = x, y, width, height
        longest = max((len(text) for _, text in y.ticks), default=0)
        self.left = min(7 * longest + (34 if y.label else 14), width // 2)
        self.right, self.top, self.bottom = width - 20, 20, height - 40
        self._marks: list[Markup] = []

    def line(self, points: Iterable[tuple[float, float]], colour: str, steps: bool = False) -> None:
        """With `steps`, each value holds until the next point."""
        places = [self._place(*point) for point in points]
        moves = (f"H{x}V{y}" if steps else f"L{x} {y}" for x, y in places[1:])
        if places:
            path = "M{} {}".format(*places[0]) + "".join(moves)
            self._marks.append(tag("path", d=path, class_=f"line {colour}"))

    def band(self, spans: Iterable[tuple[float, float, float]], colour: str) -> None:
        """Shade between a low and a high value at each x."""
        spans = list(spans)
        outline = [(x, low) for x, low, _ in spans] + [(x, high) for x, _, high in spans[::-1]]
        points = " ".join("{},{}".format(*self._place(*point)) for point in outline)
        self._marks.append(tag("polygon", points=points, class_=f"band {colour}"))

    def dot(
        self, x: float, y: float, colour: str, title: str | None = None, radius: float = 3.5
    ) -> None:
        cx, cy = self._place(x, y)
        hint = tag("title", title) if title else None
        self._marks.append(tag("circle", hint, cx=cx, cy=cy, r=radius, class_=f"dot {colour}"))

    def rule(self, x: float, label: str, colour: str = "bad") -> None:
        """A labelled vertical line."""
        at, flipped = self._place(x, self.y.low)[0], self.x.fraction(x) > 0.75
        self._marks += [
            tag("path", d=f"M{at} {self.top}V{self.bottom}", class_=f"rule {colour}"),
            _text(label, at, self.top - 7, "end" if flipped else "start"),
        ]

    def render(self, description: str, legend: Iterable[tuple[str, str]] = ()) -> Markup:
        """`description` is for screen readers. `legend` pairs names with colours."""
        box = f"0 0 {self.width} {self.height}"
        svg = tag("svg", self._axes(), self._marks, viewBox=box, role="img", aria_label=description)
        return tag("figure", key(legend), tag("div", svg, class_="scroll"))

    def _place(self, x: float, y: float) -> tuple[float, float]:
        return (
            round(self.left + self.x.fraction(x) * (self.right - self.left), 1),
            round(self.bottom - self.y.fraction(y) * (self.bottom - self.top), 1),
        )

    def _axes(self) -> Iterable[Content]:
        for value, text in self.x.ticks:
            x = self._place(value, self.y.low)[0]
            yield tag("path", d=f"M{x} {self.top}V{self.bottom}", class_="grid")
            yield _text(text, x, self.bottom + 16)
        for value, text in self.y.ticks:
            y = self._place(self.x.low, value)[1]
            yield tag("path", d=f"M{self.left} {y}H{self.right}", class_="grid")
            yield _text(text, self.left - 8, y + 4, "end")
        yield _text(self.x.label, (self.left + self.right) / 2, self.height - 5)
        middle = (self.top + self.bottom) / 2
        yield tag("g", _text(self.y.label, -middle, 13), transform="rotate(-90)")


def key(legend: Iterable[tuple[str, str]]) -> Content:
    entries = [tag("span", tag("i", class_=colour), name) for name, colour in legend]
    return tag("figcaption", entries) if entries else None


def _text(text: str, x: float, y: float, anchor: str = "middle") -> Markup:
    return tag("text", text, x=round(x, 1), y=round(y, 1), text_anchor=anchor)
