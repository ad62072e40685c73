"""When a generated text ends. `attnres generate` and the adapter of the evaluation harness both ask here."""

import dataclasses
import enum
from collections.abc import Iterable, Sequence

from attnres_jax.data.tokenizers import Tokenizer


class StopReason(enum.StrEnum):
    """Why a text ended. Where several reasons hold at once, the one that stands first here is given."""

    SEPARATOR = "separator"
    """The model ended the document. The separator is not a part of the text."""

    STOP_STRING = "stop_string"
    """The text came to hold one of the stop strings, and is cut before it."""

    MAX_NEW_TOKENS = "max_new_tokens"
    """It has as many tokens as were asked for."""

    CONTEXT = "context"
    """For one more token, the model would have to read more than the context that it was trained on."""


@dataclasses.dataclass(frozen=True)
class StopRule:
    """The limits of one text. A separator ends it in any case."""

    max_new_tokens: int

    context: int | None = None
    """The most tokens that the model may read. It is None if the caller slides the context along the text."""

    stop_strings: Sequence[str] = ()
    """Strings that end the text, even if they span several tokens. An empty one is ignored."""


class Continuation:
    """The tokens that have been generated after one prompt, and why they ended.

    Attributes:
        tokens: The new tokens, without a separator.
        stop: The reason why it ended, or None while it goes on.
    """

    def __init__(self, prompt: Sequence[int], rule: StopRule, tokenizer: Tokenizer) -> None:
        self.prompt = prompt
        self.tokens: list[int] = []
        self._rule = rule
        self._tokenizer = tokenizer
        self.stop = self._reason_to_stop()

    @property
    def most_tokens(self) -> int:
        """The number of new tokens at which it ends at the latest."""
        if self._rule.context is None:
            return self._rule.max_new_tokens
        # The last token is only predicted and never read, so it needs no place in the context.
        room = self._rule.context + 1 - len(self.prompt)
        return min(self._rule.max_new_tokens, room)

    @property
    def text(self) -> str:
        """The new tokens as text, up to the first stop string."""
        text = self._tokenizer.decode(self.tokens)
        return text[: self._find_stop_string(text)]

    def add(self, token: int) -> None:
        """Takes the model's next token. A text that has ended ignores it, as the rest of its batch may go on."""
        if self.stop is not None:
            return
        if token == self._tokenizer.vocabulary.separator:
            self.stop = StopReason.SEPARATOR
            return
        self.tokens.append(token)
        self.stop = self._reason_to_stop()

    def _reason_to_stop(self) -> StopReason | None:
        if self._rule.stop_strings:
            text = self._tokenizer.decode(self.tokens)
            if self._find_stop_string(text) is not None:
                return StopReason.STOP_STRING
        if len(self.tokens) >= self._rule.max_new_tokens:
            return StopReason.MAX_NEW_TOKENS
        if len(self.tokens) >= self.most_tokens:
            return StopReason.CONTEXT
        return None

    def _find_stop_string(self, text: str) -> int | None:
        starts = [text.index(string) for string in self._rule.stop_strings if string and string in text]
        return min(starts, default=None)


def extend_until_stopped(batch: Sequence[Continuation], stream: Iterable[Sequence[int]]) -> None:
    """Hands each text its tokens from `stream`, and asks for no more once all texts have ended.

    Args:
        batch: The texts that are generated together.
        stream: At each step, the next token of every text. Rows beyond the texts are padding, and are ignored.
    """
    for tokens in stream:
        for continuation, token in zip(batch, tokens, strict=False):
            continuation.add(token)
        if all(continuation.stop is not None for continuation in batch):
            return
