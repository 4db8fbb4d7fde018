"""The comparison as a bar chart."""

from pathlib import Path
from typing import Any

COLOURS = {
    "cli": "#1f6feb",
    "api": "#79b8ff",
    "tuned": "#6e7781",
    "ray": "#d4a72c",
    "sbert": "#2da44e",
    "shipped": "#afb8c1",
}
LEFT, WIDTH, BAR = 240, 400, 16


def write_chart(results: dict[str, dict[str, Any]], labels: dict[str, str], path: Path) -> None:
    """Each workload has its own scale, on which its fastest contender fills the width."""
    shapes, y = [], 14
    for name, runs in results.items():
        fastest = max(run["rows_per_s"] for run in runs.values())
        shapes.append(f'<text x="12" y="{y + 12}" font-weight="bold">{name}</text>')
        for contender, run in runs.items():
            length, colour = WIDTH * run["rows_per_s"] / fastest, COLOURS[contender]
            shapes += [
                f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{labels[contender]}</text>',
                f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="{BAR - 2}" fill="{colour}"/>',
                f'<text x="{LEFT + length + 6:.0f}" y="{y + 12}">{run["rows_per_s"]:,.1f} rows/s</text>',
            ]
            y += BAR
        y += BAR
    size = f'width="{LEFT + WIDTH + 100}" height="{y}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    path.write_text("\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"]))
