"""The one rule by which text is held out for validation, where no file is meant for that.

Documents are cut into pieces that are short beside the validation split, and pieces are held out at even intervals.
So every stretch of the corpus gives its share. Copies of a document are treated alike, and never stand on both sides.

That takes a plan of the documents, whose memory must be bounded. Beyond it, each piece is drawn by a hash of its
document. There are then so many pieces that chance evens out.

The rule decides the fingerprints of stores, and through them the identities of runs.
"""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

from attnres_jax.records.store import Split

TOO_LITTLE = "The corpus has too little text, without its copies, to hold out a share of it."
PLANNED_BYTES = 2**28
PLANNED_DOCUMENTS = 2**19
# A piece is short enough for validation to have this many, as far as the two bounds below allow.
_PIECES_HELD_OUT = 32
_SHORTEST_PIECE = 64
_LONGEST_PIECE = 2**16
# The copies of one piece may fill at most this much of the validation split.
_MOST_FOR_COPIES = 0.25
_HASH_VALUES = 2**64


class _Document(NamedTuple):
    """What the rule needs to know of a document."""

    hash: int
    length: int

    @classmethod
    def of(cls, text: bytes) -> Self:
        return cls(_hash(text), len(text))

    def pieces(self, longest: int | None) -> Iterator[range]:
        count = math.ceil(self.length / longest) if longest else 1
        for index in range(count):
            yield range(index * self.length // count, (index + 1) * self.length // count)

    def draw(self, piece: range) -> float:
        """Returns a number between 0 and 1 that depends on the content alone."""
        value = self.hash if len(piece) == self.length else _hash(f"{self.hash}:{piece.start}".encode())
        return value / _HASH_VALUES


@dataclasses.dataclass(frozen=True)
class Holdout:
    """Which parts of a corpus are held out. Given only a share, it draws whole documents by their hashes."""

    share: float
    piece_length: int | None = None
    planned: Mapping[_Document, tuple[range, ...]] = dataclasses.field(default_factory=dict)
    """The held-out pieces of each document at the start of the corpus."""

    @classmethod
    def plan(cls, documents: Iterable[bytes], share: float) -> Self:
        """Reads the corpus in order, as far as the plan reaches."""
        copies: collections.Counter[_Document] = collections.Counter()
        total = 0
        for text in documents:
            if total >= PLANNED_BYTES or len(copies) >= PLANNED_DOCUMENTS:
                piece_length = _LONGEST_PIECE
                break
            copies[_Document.of(text)] += 1
            total += len(text)
        else:
            piece_length = _piece_length(total, share)
        return cls(share, piece_length, _choose_pieces(copies, share, piece_length))

    @property
    def fingerprint(self) -> str:
        """A hash of the plan, by which an interrupted preparation knows that it still holds."""
        chosen = [(document.hash, piece.start) for document, pieces in self.planned.items() for piece in pieces]
        return fingerprint_of((self.piece_length, len(self.planned), chosen))

    def divide(self, text: bytes) -> list[tuple[Split, bytes]]:
        """Returns a document's parts in order, each with its split. It is cut only where the split changes."""
        document = _Document.of(text)
        pieces = self.planned.get(document)
        if pieces is None:
            pieces = tuple(piece for piece in document.pieces(self.piece_length) if document.draw(piece) < self.share)

        parts: list[tuple[Split, bytes]] = []
        position = 0
        for piece in _joined(pieces):
            start = max(position, _cut_near(text, piece.start, len(piece)))
            stop = max(start, _cut_near(text, piece.stop, len(piece)))
            parts += [("train", text[position:start]), ("validation", text[start:stop])]
            position = stop
        parts.append(("train", text[position:]))
        return [(split, part) for split, part in parts if part]


def held_out_tokens(count: int, share: float) -> list[range]:
    """Returns the positions to hold out of `count` tokens, which are treated as one document."""
    document = _Document(hash=0, length=count)
    return _joined(_choose_pieces({document: 1}, share, _piece_length(count, share))[document])


def fingerprint_of(choice: object) -> str:
    """Returns a short hash of numbers and ranges."""
    return f"{_hash(repr(choice).encode()):016x}"


def _piece_length(total: int, share: float) -> int:
    wanted = math.ceil(share * total)
    length = min(max(wanted // _PIECES_HELD_OUT, _SHORTEST_PIECE), wanted)
    # A tiny share must not cut a large corpus into countless pieces.
    return min(max(length, total // PLANNED_DOCUMENTS, 1), _LONGEST_PIECE)


def _choose_pieces(
    copies: Mapping[_Document, int], share: float, piece_length: int
) -> dict[_Document, tuple[range, ...]]:
    """Walks through the corpus, and holds out the next piece whenever validation has fallen behind its share.

    A piece's own length has no say in that, or validation would get only the short documents.
    """
    wanted = share * sum(document.length * count for document, count in copies.items())
    heaviest = max(piece_length, _MOST_FOR_COPIES * wanted)
    chosen = {}
    deficit = 0.0
    threshold = None
    for document, count in copies.items():
        held_out = []
        for piece in document.pieces(max(piece_length // count, min(piece_length, _SHORTEST_PIECE))):
            weight = count * len(piece)
            if weight > heaviest:
                continue
            if threshold is None:
                threshold = weight / 2
            if deficit >= threshold:
                held_out.append(piece)
                deficit -= weight
                # Fixed intervals could fall in step with a corpus whose kinds of documents alternate.
                threshold = weight * document.draw(piece)
            deficit += share * weight
        chosen[document] = tuple(held_out)
    return chosen


def _joined(pieces: Iterable[range]) -> list[range]:
    joined: list[range] = []
    for piece in pieces:
        start = joined.pop().start if joined and joined[-1].stop == piece.start else piece.start
        joined.append(range(start, piece.stop))
    return joined


def _cut_near(text: bytes, position: int, piece_length: int) -> int:
    """Moves a cut on to a line end that is close, or else to a space, or else to the start of a character."""
    if position == 0:
        return 0
    for gap in (b"\n", b" "):
        found = text.find(gap, position - 1, position + piece_length // 4)
        if found >= 0 and position < len(text):
            return found + 1
    while position < len(text) and text[position] & 0xC0 == 0x80:  # In UTF-8 such a byte continues a character.
        position += 1
    return position


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])
