"""A bar chart of speed ratios, as SVG. With no plotting library, it is small and has the same bytes on any machine."""

import math
from xml.sax.saxutils import escape

_WIDTH, _HEIGHT = 880, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 868, 78, 340
_TICKS = (0.1, 0.25, 0.5, 0.67, 0.8, 1, 1.25, 1.5, 2, 3, 4, 6, 10)

# The chart paints its own background, so it stays legible on a page whose theme is not the system's.
_STYLE = """
text{font:13px sans-serif;fill:#1f2328;text-anchor:middle}
.title{font-size:16px;font-weight:bold}.title,.note{text-anchor:start}.tick{text-anchor:end}.small{font-size:10px}
.paper{fill:#fff}.grid{stroke:#d8dee4}.level{stroke:#1f2328}.faster{fill:#1f77d0}.slower{fill:#e8590c}
@media(prefers-color-scheme:dark){text{fill:#e6edf3}.paper{fill:#0d1117}.grid{stroke:#30363d}.level{stroke:#e6edf3}}
"""


def draw(title: str, note: str, groups: dict[str, dict[str, list[float]]]) -> str:
    """`groups[heading][row]` has a ratio for each page size.

    Bars start at 1 on a logarithmic axis that cuts none off, so twice as fast and half as fast are equally long.
    """
    everything = [ratio for rows in groups.values() for ratios in rows.values() for ratio in ratios]
    low, high = min(1, *everything) / 1.1, max(1, *everything) * 1.1
    step = (_RIGHT - _LEFT) / sum(len(rows) + 1 for rows in groups.values())
    width = (step - 4) / max(len(ratios) for rows in groups.values() for ratios in rows.values())

    def y(ratio: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * math.log(ratio / low) / math.log(high / low)

    parts = [_text(16, 28, title, "title"), _text(16, 50, note, "note")]
    for tick in (tick for tick in _TICKS if low <= tick <= high):
        parts += [_rule(_LEFT, _RIGHT, y(tick), "grid"), _text(_LEFT - 6, y(tick) + 4, f"{tick}x", "tick")]
    x = _LEFT + step / 2
    for heading, rows in groups.items():
        end = x + step * len(rows)
        parts += [_rule(x + 2, end - 2, _BOTTOM + 26, "level"), _text((x + end) / 2, _BOTTOM + 44, heading)]
        for name, ratios in rows.items():
            left = x + (step - width * len(ratios)) / 2
            for i, ratio in enumerate(ratios):
                top, bottom = sorted((y(ratio), y(1)))
                parts.append(
                    f'<rect class="{"faster" if ratio >= 1 else "slower"}" x="{left + i * width:.1f}" y="{top:.1f}" '
                    f'width="{width - 0.6:.1f}" height="{bottom - top:.1f}"/>'
                )
            parts.append(_text(x + step / 2, _BOTTOM + 18, name, "small"))
            if round(min(ratios), 2) < 1:  # a small loss is too thin a bar to see
                parts.append(_text(x + step / 2, y(min(ratios)) + 13, f"{min(ratios):.2f}"[1:], "small"))
            x += step
        x += step
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>"
        f'<rect class="paper" width="{_WIDTH}" height="{_HEIGHT}" rx="6"/>'
    )
    return "\n".join([head, *parts, _rule(_LEFT, _RIGHT, y(1), "level"), "</svg>\n"])


def _text(x: float, y: float, words: str, style: str = "label") -> str:
    return f'<text class="{style}" x="{x:.1f}" y="{y:.1f}">{escape(words)}</text>'


def _rule(start: float, end: float, y: float, style: str) -> str:
    return f'<path class="{style}" d="M{start:.1f} {y:.1f}H{end:.1f}"/>'
