"""Draws the results as an SVG bar chart."""

from typing import NamedTuple
from xml.sax.saxutils import escape

COLOURS = {"nginx": "#c3c8cf", "HAProxy": "#8c959f", "HAProxy with weights": "#57606a", "gpulb": "#1a7f37"}
WIDTH, LEFT, LONGEST_BAR, BAR, TOP = 800, 370, 360, 15, 62


class Result(NamedTuple):
    mean: float
    p95: float


def draw(results: dict[str, dict[str, Result]]) -> str:
    """`results` maps a scenario's title to each proxy's result."""
    parts = [
        '<text x="16" y="26" font-size="16" font-weight="bold">p95 latency on 8 simulated GPUs</text>',
        '<text x="16" y="44" fill="#57606a">Shorter is better. Each scenario has its own scale.</text>',
    ]
    y = TOP
    for title, row in results.items():
        parts.append(f'<text x="16" y="{y + len(row) * BAR // 2 + 4}" font-size="13">{escape(title)}</text>')
        slowest = max(result.p95 for result in row.values())
        for name, result in row.items():
            length = LONGEST_BAR * result.p95 / slowest
            parts += [
                f'<text x="{LEFT - 6}" y="{y + 11}" text-anchor="end">{name}</text>',
                f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="{BAR - 2}" fill="{COLOURS[name]}"/>',
                f'<text x="{LEFT + length + 6:.0f}" y="{y + 11}">{result.p95:.0f} ms</text>',
            ]
            y += BAR
        y += BAR
    style = 'font-family="sans-serif" font-size="11" fill="#1f2328"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" {style}>'
    return "\n".join([head, f'<rect width="{WIDTH}" height="{y}" fill="white"/>', *parts, "</svg>\n"])
