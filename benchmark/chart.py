"""Draws speed ratios as an SVG bar chart, on a logarithmic axis."""

import math
from dataclasses import dataclass
from xml.sax.saxutils import escape

WIDTH, ROW, TOP, LEFT, RIGHT = 820, 26, 44, 400, 770


@dataclass(frozen=True)
class Bar:
    name: str
    against: str
    speed: float
    """Ours over the yardstick's, so that more is faster."""


def draw(bars: list[Bar]) -> str:
    powers = [math.log2(bar.speed) for bar in bars]
    lowest, highest = math.floor(min(-1, *powers) - 0.4), math.ceil(max(1, *powers))
    bottom = TOP + ROW * len(bars)

    def x(power: float) -> int:
        return round(LEFT + (RIGHT - LEFT) * (power - lowest) / (highest - lowest))

    def text(at: int, y: int, anchor: str, words: str, fill: str = "#222") -> str:
        return f'<text x="{at}" y="{y}" text-anchor="{anchor}" fill="{fill}">{escape(words)}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(WIDTH // 2, 24, "middle", "Speed of softverbs over that of its yardstick (right is faster)"),
    ]
    for tick in range(lowest, highest + 1):
        colour = "#ddd" if tick else "#222"
        parts.append(f'<path d="M{x(tick)} {TOP}V{bottom}" stroke="{colour}"/>')
        parts.append(text(x(tick), bottom + 18, "middle", f"{2**tick:g}×"))
    for row, (bar, power) in enumerate(zip(bars, powers)):
        y, start, end = TOP + ROW * row, x(min(power, 0)), x(max(power, 0))
        colour = "#2a7ab0" if power >= 0 else "#d08a2c"
        parts.append(f'<rect x="{start}" y="{y + 5}" width="{end - start}" height="16" fill="{colour}"/>')
        parts.append(text(10, y + 17, "start", bar.name))
        parts.append(text(205, y + 17, "start", bar.against, "#666"))
        parts.append(text(end + 5, y + 17, "start", f"{bar.speed:.2f}×"))
    return "\n".join([*parts, "</svg>\n"])
