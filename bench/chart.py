"""An SVG bar chart of the ratios against their targets. Its colors are legible on light and dark backgrounds."""

from html import escape
from math import log2
from typing import Any

_TEXT_COLOR, _MET_COLOR, _MISSED_COLOR = "#768390", "#2a9d8f", "#d9730d"
_ROW_HEIGHT, _TOP_MARGIN, _AXIS_X, _PIXELS_PER_DOUBLING, _MAX_DOUBLINGS = 20, 34, 640, 30, 3


def render_svg(targets: list[dict[str, Any]]) -> str:
    """Draw a bar from each target to its measured ratio, on a log scale that is clamped at a factor of 8."""
    height = _TOP_MARGIN + _ROW_HEIGHT * len(targets) + 6
    elements = [
        _render_text(_AXIS_X, 16, "target", "middle"),
        _render_text(_AXIS_X - 40, 16, "missed", "end", _MISSED_COLOR),
        _render_text(_AXIS_X + 40, 16, "met", "start", _MET_COLOR),
    ]
    for index, row in enumerate(targets):
        y = _TOP_MARGIN + _ROW_HEIGHT * index
        width = _PIXELS_PER_DOUBLING * min(abs(log2(row["ratio"] / row["target"])), _MAX_DOUBLINGS)
        x, color = (_AXIS_X, _MET_COLOR) if row["met"] else (_AXIS_X - width, _MISSED_COLOR)
        elements += [
            _render_text(8, y + 10, row["label"]),
            f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="12" fill="{color}"/>',
            _render_text(852, y + 10, f"{row['ratio']:,.2f}x of {row['target']:g}x", "end"),
        ]
    elements.append(f'<path d="M{_AXIS_X} 24V{height - 4}" stroke="{_TEXT_COLOR}"/>')
    attributes = f'viewBox="0 0 860 {height}" font-family="system-ui, sans-serif" font-size="12" role="img"'
    title = "<title>Depute's ratios against their targets</title>"
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>', title, *elements, "</svg>\n"])


def _render_text(x: int, y: int, text: str, anchor: str = "start", color: str = _TEXT_COLOR) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{color}">{escape(text)}</text>'
