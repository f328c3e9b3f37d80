"""The chart of the headline speed ratios, as bars on a log scale. A bar left of the 1x line means eagerly is slower."""

import math
from html import escape

# All sizes are in pixels.
ROW, TOP = 26, 44
CHARACTER, BARS, RATIOS = 7, 340, 190  # The widths of a label's character, of the plot and of the text to its right.


def draw(leads):
    """Return the chart as SVG. Each item of `leads` is (workload, speed relative to the peer, name of the peer)."""
    logs = [math.log(max(ratio, 0.01)) for _, ratio, _ in leads]
    low, high = min([0, *logs]), max([1, *logs])
    labels = CHARACTER * max(len(work) for work, _, _ in leads) + 20
    width, height = labels + BARS + RATIOS, TOP + ROW * len(leads) + 24

    def x_position(log):
        return round(labels + BARS * (log - low) / (high - low))

    parity_x = x_position(0)
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="24" font-weight="bold">Times as fast as the best peer (log scale)</text>',
        f'<path d="M{parity_x} {TOP - 4}V{height - 24}" stroke="#555"/>',
        f'<text x="{parity_x}" y="{height - 8}" text-anchor="middle">1x</text>',
    ]
    for index, ((work, ratio, peer), log) in enumerate(zip(leads, logs, strict=True)):
        top, (left, right) = TOP + ROW * index, sorted([parity_x, x_position(log)])
        colour = "#2a7ab9" if ratio >= 1 else "#c8553d"
        shapes += [
            f'<text x="{labels - 10}" y="{top + 14}" text-anchor="end">{escape(work)}</text>',
            f'<rect x="{left}" y="{top}" width="{right - left}" height="18" fill="{colour}"/>',
            f'<text x="{right + 6}" y="{top + 14}">{ratio:.2f}x {escape(peer)}</text>',
        ]
    return "\n".join([*shapes, "</svg>\n"])
