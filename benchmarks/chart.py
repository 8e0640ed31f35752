"""The benchmark's results as a bar chart in SVG."""

from benchmarks.contenders import EAGER, STOCK, WELDED
from benchmarks.contest import Result
from benchmarks.table import speed

_COLOURS = {STOCK: "#9aa0a6", WELDED: "#d9480f"}
_LEFT, _TOP, _BAR, _ROW, _WIDEST = 140, 44, 11, 30, 470


def chart(measured: dict[str, dict[str, Result]]) -> str:
    speeds = {
        name: {tool: 0.0 if results[tool].error else speed(results[tool], results[EAGER]) for tool in _COLOURS}
        for name, results in measured.items()
    }
    unit = _WIDEST / max(1.0, *(value for row in speeds.values() for value in row.values()))
    height = _TOP + _ROW * len(speeds)
    parts = [f'<text x="{_LEFT}" y="22">Speed over eager (dashed line)</text>']
    for place, (tool, colour) in enumerate(_COLOURS.items()):
        parts.append(f'<text x="{400 + 120 * place}" y="22" fill="{colour}" font-weight="bold">■ {tool}</text>')
    for row, (name, values) in enumerate(speeds.items()):
        top = _TOP + _ROW * row
        parts.append(f'<text x="{_LEFT - 8}" y="{top + 15}" text-anchor="end">{name}</text>')
        for place, (tool, value) in enumerate(values.items()):
            y, width = top + _BAR * place, value * unit
            parts.append(f'<rect x="{_LEFT}" y="{y}" width="{width:.0f}" height="{_BAR - 1}" fill="{_COLOURS[tool]}"/>')
            parts.append(f'<text x="{_LEFT + width + 4:.0f}" y="{y + 9}" font-size="10">{value:.2f}</text>')
    parts.append(f'<path d="M{_LEFT + unit:.0f} {_TOP - 6}V{height}" stroke="#222" stroke-dasharray="3"/>')
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="660" height="{height + 8}" font-family="sans-serif"'
    return "\n".join(
        [f'{opening} font-size="13">', '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"]
    )
