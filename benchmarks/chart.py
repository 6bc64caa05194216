"""Draws docs/ratios.svg from the tables in docs/benchmarks.md: `python -m benchmarks.chart`."""

import math
from collections.abc import Iterator
from fractions import Fraction
from html import escape

from benchmarks.harness import ROOT

# A bar's label, and how the row that it shows begins.
GROUPS = {
    "Server CPU for whole replies, against vLLM's Rust front end": {
        "128 replies, streamed": "128 replies, streamed |",
        "128 replies, not streamed": "128 replies, not streamed |",
    },
    "Server CPU for a prompt, against the same": {
        "Short chats, 32 at once": "Short chats, 32 at once: CPU |",
        "A long prompt never seen": "A long prompt never seen: CPU |",
        "Agent turns with tools": "Agent turns: CPU |",
        "Next turn of a long chat": "Next turn of a long chat: CPU |",
        "32 long chats taking turns": "32 long chats taking turns: CPU |",
    },
    "Time a call, against transformers": {
        "Encode 32 KB": "Encode 32 KB on tokenizers-1 |",
        "Next turn of a 100-turn chat": "Next turn of 100 on tokenizers-1",
        "A 720p image": "A 720p JPEG",
    },
}
WIDTH, ROW, PARITY_X, DECADE = 760, 28, 620, 150
STYLE = """
text { font: 14px system-ui, sans-serif; fill: #1c1d21 } .title { font-weight: 600 }
.less { fill: #5b34a0 } .more { fill: #c2571a } line { stroke: #5a5e68 }
"""


def ratio(table: str, start: str) -> float:
    row = next(line for line in table.splitlines() if line.startswith(f"| {start}"))
    figure = row.split("|")[-2].strip()
    return float(Fraction(figure.replace(",", "").removesuffix("x")))


def bar(label: str, value: float, y: int) -> Iterator[str]:
    end = PARITY_X + DECADE * math.log10(value)
    left, right = sorted((end, PARITY_X))
    kind = "less" if value < 1 else "more"
    words = f"1/{1 / value:.0f}" if value < 0.1 else f"{value:.2f}x"
    yield f'<text x="28" y="{y}">{escape(label)}</text>'
    size = f'width="{right - left:.0f}" height="18"'
    yield f'<rect class="{kind}" x="{left:.0f}" y="{y - 14}" {size}/>'
    yield f'<text x="{right + 8:.0f}" y="{y}">{words}</text>'


def draw(table: str) -> str:
    parts, y = [], 0
    for title, bars in GROUPS.items():
        y += ROW + 6
        parts.append(f'<text class="title" x="16" y="{y}">{escape(title)}</text>')
        for label, start in bars.items():
            y += ROW
            parts += bar(label, ratio(table, start), y)
    parts.append(f'<line x1="{PARITY_X}" x2="{PARITY_X}" y1="40" y2="{y + 12}"/>')
    parts.append(
        f'<text x="{PARITY_X}" y="{y + 30}" text-anchor="middle">the peer (log scale)</text>'
    )
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 44}">'
    paper = '<rect width="100%" height="100%" rx="6" fill="#fff"/>'
    return "\n".join([head, f"<style>{STYLE}</style>", paper, *parts, "</svg>\n"])


if __name__ == "__main__":
    (ROOT / "docs/ratios.svg").write_text(draw((ROOT / "docs/benchmarks.md").read_text()))
