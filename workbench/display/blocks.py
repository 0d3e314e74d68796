"""What views are made of. Each block renders as terminal text and as HTML, in which every value is escaped.

JupyterLab drops the style sheet of a notebook that it does not trust, so the HTML must read rightly without it.
"""

import base64
import io
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from itertools import zip_longest
from typing import Any, Protocol
from unicodedata import category

_WIDEST_CELL = 50  # characters, in a terminal
_STYLE = """<style>
.workbench p {margin: .6em 0; max-width: 60em}
.workbench .lead {font-size: 1.08em; border-left: 4px solid #2a78c2; padding: .3em .8em}
.workbench .note {font-size: .88em; opacity: .75}
.workbench .heading {margin-top: 1.4em}
.workbench mark {background: #e0821466; color: inherit; border-radius: 2px; padding: 0; white-space: pre-wrap}
.workbench .scroll {overflow-x: auto}
.workbench table {border-collapse: collapse; margin: .6em 0 !important; table-layout: auto; font-size: .93em}
.workbench tr {background: none !important; border-bottom: 1px solid #8884}
.workbench th, .workbench td {padding: .35em .7em; vertical-align: top; max-width: none}
.workbench .left {text-align: left !important}
.workbench td.left {overflow-wrap: anywhere; min-width: 7em}
.workbench .right {text-align: right !important; white-space: nowrap; font-variant-numeric: tabular-nums}
.workbench th.right {white-space: normal}
.workbench small {opacity: .65}
.workbench .passages td {width: 50%; overflow-wrap: anywhere}
.workbench img {display: block; margin: .4em 0; max-width: 100%; height: auto; border-radius: 4px}
@media (max-width: 48em) {
  .workbench table, .workbench tbody, .workbench tr, .workbench .left, .workbench .right {display: block}
  .workbench thead {display: none}
  .workbench tr {padding: .5em 0}
  .workbench .left, .workbench .right {padding: .1em 0; width: auto !important; text-align: left !important}
  .workbench .left, .workbench .right {white-space: normal; overflow-wrap: anywhere}
  .workbench td:empty, .workbench .right br {display: none}
  .workbench td[data-label]::before {content: attr(data-label) ": "; font-weight: 600}
}
</style>"""
_ALIGNED = {side: f'class="{side}" style="text-align: {side}"' for side in ("left", "right")}
_TABLE = '<table cellpadding="7">'


class Block(Protocol):
    def text(self) -> str: ...
    def html(self) -> str: ...


@dataclass
class Lead:
    """The sentence that a reader came for."""

    sentence: str

    def text(self) -> str:
        return "\n".join(textwrap.fill(line, 110) for line in self.sentence.splitlines())

    def html(self) -> str:
        return f'<p class="{type(self).__name__.lower()}">{escape(self.sentence)}</p>'


class Paragraph(Lead):
    """Plain prose."""


class Note(Lead):
    """Small print."""


class Heading(Lead):
    """Of a part of a long view."""

    def html(self) -> str:
        return f'<p class="heading"><strong>{escape(self.sentence)}</strong></p>'


def harmless(text: str) -> str:
    """A model's text with its lines, and with nothing else in it that a terminal would obey."""
    return "".join(repr(each)[1:-1] if category(each) == "Cc" and each not in "\n\t" else each for each in text)


def visible(text: str) -> str:
    """A model's text on one line, with nothing in it that a terminal would obey."""
    return "".join(each if each.isprintable() else "↵" if each == "\n" else repr(each)[1:-1] for each in text)


@dataclass
class Facts:
    facts: dict[str, str]

    def text(self) -> str:
        width = max(map(len, self.facts))
        return "\n".join(f"{name:<{width}}  {value}" for name, value in self.facts.items())

    def html(self) -> str:
        row = f"<tr><th {_ALIGNED['left']}>{{}}</th><td {_ALIGNED['left']}>{{}}</td></tr>"
        rows = (row.format(escape(name), escape(value)) for name, value in self.facts.items())
        return f"{_TABLE}{''.join(rows)}</table>"


@dataclass
class Marked:
    """Text with one part that stands out."""

    before: str
    marked: str
    after: str

    def text(self) -> str:
        return f"{self.before}«{self.marked}»{self.after}" if self.marked else self.before + self.after

    def html(self) -> str:
        before, marked, after = map(escape, (self.before, self.marked, self.after))
        return f"{before}<mark>{marked}</mark>{after}" if marked else before + after


Cell = str | tuple[str, str] | Marked  # a tuple is a value and its interval


def inline(cell: Cell, unit: str = "") -> str:
    return (
        cell.text()
        if isinstance(cell, Marked)
        else cell + unit
        if isinstance(cell, str)
        else f"{cell[0]}{unit} ({cell[1]})"
    )


def _cell_html(cell: Cell) -> str:
    if isinstance(cell, Marked):
        return cell.html()
    return escape(cell) if isinstance(cell, str) else "{} <br><small>({})</small>".format(*map(escape, cell))


@dataclass
class Table:
    rows: list[dict[str, Any]]  # of cells
    left: int = 1  # how many columns hold words

    def text(self) -> str:
        lines = [list(self.rows[0])]
        lines += [list(map(inline, row.values())) for row in self.rows]
        wrapped = [[textwrap.wrap(cell, _WIDEST_CELL) for cell in line] for line in lines]
        lines = [list(line) for cells in wrapped for line in zip_longest(*cells, fillvalue="")]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def html(self) -> str:
        def line(tag: str, cells: list[Cell]) -> str:
            parts = []
            for index, (title, cell) in enumerate(zip(self.rows[0], cells, strict=False)):
                attributes = _ALIGNED["left" if index < self.left else "right"] + f' data-label="{escape(title)}"'
                parts.append(f"<{tag} {attributes}>{_cell_html(cell)}</{tag}>")
            return f"<tr>{''.join(parts)}</tr>"

        body = "".join(line("td", list(row.values())) for row in self.rows)
        head = line("th", list(self.rows[0]))
        return f'<div class="scroll">{_TABLE}<thead>{head}</thead><tbody>{body}</tbody></table></div>'


@dataclass
class Passages:
    """A prompt, and texts of several lines that answer it, by who wrote them."""

    prompt: str
    answers: dict[str, Marked]

    def text(self) -> str:
        texts = {"Prompt": self.prompt} | {name.strip(): each.text() for name, each in self.answers.items()}
        return "\n".join(f"{name}:\n{textwrap.indent(harmless(text), '    ')}" for name, text in texts.items())

    def html(self) -> str:
        table = Table([dict(self.answers)], left=len(self.answers)).html().replace("\n", "<br>")
        return f'<p><strong>Prompt:</strong> {escape(self.prompt)}</p><div class="passages">{table}</div>'


@dataclass
class Picture:
    draw: Callable[[Any], object]  # onto matplotlib axes
    description: str
    size: tuple[float, float] = (7.5, 3.8)

    def text(self) -> str:
        return ""

    def html(self) -> str:
        from matplotlib.figure import Figure

        figure, png = Figure(figsize=self.size, layout="constrained"), io.BytesIO()
        self.draw(figure.add_subplot())
        figure.savefig(png, format="png", dpi=150, facecolor="white", metadata={"Software": None})
        source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        return f'<img src="{source}" alt="{escape(self.description)}" width="{self.size[0] * 96:.0f}">'


class View:
    """Something that draws itself, in a notebook and in a terminal."""

    def blocks(self) -> list[Block]:
        return []

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, (block.text() for block in self.blocks())))

    def _repr_html_(self) -> str:
        content = "".join(block.html() for block in self.blocks())
        return f'{_STYLE}<div class="workbench tex2jax_ignore mathjax_ignore">{content}</div>'


@dataclass(repr=False)
class Words(View):
    text: str

    def blocks(self) -> list[Block]:
        return [Paragraph(self.text)]
