"""The first rows of a text or a task, as a model will see them."""

from dataclasses import dataclass
from html import escape

from workbench.display.blocks import Block, Lead, Marked, Note, visible
from workbench.display.views import Rows

_SHOWN_ROWS, _SHOWN_CHARACTERS = 5, 600  # the second, of each part of a row


@dataclass
class Passage:
    """Text with its own line breaks, in parts that are plain and marked by turns."""

    title: str
    parts: list[str]

    def _pieces(self) -> list[Marked]:
        parts = ["\n".join(map(visible, _shortened(part).split("\n"))) for part in self.parts]
        return [Marked(plain, marked, "") for plain, marked in zip(parts[::2], [*parts[1::2], ""], strict=False)]

    def text(self) -> str:
        body = "".join(piece.text() for piece in self._pieces()).rstrip("\n")
        return f"{visible(self.title)}\n{body}".replace("\n", "\n  ")

    def html(self) -> str:
        body = "".join(piece.html() for piece in self._pieces())
        return f'<p class="heading">{escape(self.title)}</p><pre style="white-space: pre-wrap">{body}</pre>'


def _shortened(text: str) -> str:
    half, hidden = _SHOWN_CHARACTERS // 2, len(text) - _SHOWN_CHARACTERS
    return text if hidden < half else f"{text[:half]} … {hidden:,} more characters … {text[-half:]}"


@dataclass(repr=False)
class Preview(Rows):
    name: str
    notes: list[str]  # on all that was left out

    def _around(self, passages: list[Passage], unit: str, marked: str) -> list[Block]:
        count = len(self.rows)
        lead = f"{self.name} has {count:,} {unit}{'s' * (count != 1)}. The marked text is {marked}."
        more = [f"These are the first {len(passages)}. `.rows` and `--json` have all."] if count > len(passages) else []
        return [Lead(visible(lead)), *passages, *(Note(visible(note)) for note in more + self.notes)]


@dataclass(repr=False)
class TextPreview(Preview):
    places: list[str]
    learned: list[list[tuple[int, int]]]  # each row's spans of characters

    def blocks(self) -> list[Block]:
        passages = []
        for row, place, spans in zip(self.rows[:_SHOWN_ROWS], self.places, self.learned, strict=False):
            cuts = [0, *(end for span in spans for end in span)]
            passages.append(Passage(place, [row["text"][a:b] for a, b in zip(cuts, [*cuts[1:], None], strict=True)]))
        return self._around(passages, "document", "what fine-tuning would learn")


@dataclass(repr=False)
class TaskPreview(Preview):
    def blocks(self) -> list[Block]:
        passages = []
        for number, row in enumerate(self.rows[:_SHOWN_ROWS], 1):
            at = row["choices"].index(row["answer"])
            before, after = (
                "".join(f"\n- {c}" for c in part) for part in (row["choices"][:at], row["choices"][at + 1 :])
            )
            passages.append(Passage(f"question {number}", [f"{row['context']}{before}\n- ", row["answer"], after]))
        return self._around(passages, "question", "the right answer")
