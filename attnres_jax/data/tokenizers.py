"""Text to tokens: bytes, or a Hugging Face tokenizer."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from jaxtyping import UInt

from attnres_jax.base.errors import UserError, import_extra
from attnres_jax.data.store import Vocabulary

type Tokens = UInt[np.ndarray, " tokens"]

_USUAL_SEPARATORS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class Tokenizer(Protocol):
    vocabulary: Vocabulary

    def encode(self, documents: Sequence[bytes]) -> list[Tokens]:
        """Each UTF-8 document's tokens, followed by the separator."""
        ...

    def decode(self, tokens: Sequence[int]) -> str:
        """Without separators."""
        ...

    def count_bytes(self, tokens: Sequence[int]) -> int: ...


class ByteTokenizer:
    vocabulary = Vocabulary(
        name="bytes",
        size=257,
        separator=256,
        fingerprint=hashlib.sha256(b"bytes+separator").hexdigest(),
        dtype="uint16",
    )

    def encode(self, documents: Sequence[bytes]) -> list[Tokens]:
        separator = np.array([self.vocabulary.separator], "<u2")
        return [np.concatenate([np.frombuffer(document, np.uint8), separator], dtype="<u2") for document in documents]

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(token for token in tokens if token < 256).decode(errors="replace")

    def count_bytes(self, tokens: Sequence[int]) -> int:
        return sum(token < 256 for token in tokens)


class HuggingFaceTokenizer:
    def __init__(self, name: str, separator: str | int | None) -> None:
        library = import_extra("tokenizers", "data")
        path = Path(name) / "tokenizer.json" if Path(name).is_dir() else Path(name)
        try:
            is_file = path.is_file() or path.suffix == ".json"
            loaded = library.Tokenizer.from_file(str(path)) if is_file else library.Tokenizer.from_pretrained(name)
            self._compiled = loaded.compile()
        except Exception as error:  # The library and the hub's client raise errors of many kinds.
            raise UserError(f"Cannot load the tokenizer '{name}': {str(error).splitlines()[0]}") from None
        if isinstance(separator, int):
            separator = self._compiled.id_to_token(separator)
        name = str(path.absolute()) if is_file else name
        ids = [self._compiled.token_to_id(token) for token in ([separator] if separator else _USUAL_SEPARATORS)]
        separator_id = next((one for one in ids if one is not None), None)
        if separator_id is None:
            raise UserError(
                f"The tokenizer has no token '{separator or _USUAL_SEPARATORS[0]}'. Name one with --separator."
            )
        vocab = sorted(self._compiled.get_vocab().items())
        # Of what it does and not of its file, whose layout changes between versions of the library.
        rules = {key: json.loads(loaded.to_str()).get(key) for key in ("normalizer", "pre_tokenizer")}
        fingerprint = hashlib.sha256(json.dumps([vocab, rules, separator_id], sort_keys=True).encode()).hexdigest()
        self._separator: int = separator_id
        size = max(token_id for _, token_id in vocab) + 1
        self.vocabulary = Vocabulary(
            name=name,
            size=size,
            separator=separator_id,
            fingerprint=fingerprint,
            dtype="uint16" if size <= 2**16 else "uint32",
        )

    def encode(self, documents: Sequence[bytes]) -> list[Tokens]:
        """Runs on all cores. A document that spells out a special token gets plain tokens for it."""
        texts = [document.decode() for document in documents]
        encodings = self._compiled.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=True, padding=None, truncation=None
        )
        return [np.append(one.ids, self._separator).astype(self.vocabulary.numpy_dtype) for one in encodings]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._compiled.decode([token for token in tokens if token != self._separator])

    def count_bytes(self, tokens: Sequence[int]) -> int:
        # A character that is cut in two decodes to U+FFFD, which is longer than the piece it stands for.
        return len(self.decode(tokens).replace("\ufffd", "?").encode())


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """A prompt starts after a separator, as documents do in training."""
    try:
        *tokens, separator = tokenizer.encode([text.encode()])[0].tolist()
    except UnicodeEncodeError:
        raise UserError(f"The prompt {text[:40]!r} is not valid UTF-8.") from None
    return [separator, *tokens]


def tokenizer_of(vocabulary: Vocabulary) -> Tokenizer:
    """The tokenizer that made a store."""
    if vocabulary.separator is None:
        raise UserError("The run's token files came without a tokenizer. Give `attnres prepare` their --tokenizer.")
    is_bytes = vocabulary.name == "bytes"
    tokenizer: Tokenizer = ByteTokenizer() if is_bytes else HuggingFaceTokenizer(vocabulary.name, vocabulary.separator)
    if tokenizer.vocabulary.fingerprint != vocabulary.fingerprint:
        raise UserError(f"The tokenizer '{vocabulary.name}' has changed since the corpus was prepared.")
    return tokenizer


def load_tokenizer(name: str, separator: str | None = None) -> Tokenizer:
    if name != "bytes":
        return HuggingFaceTokenizer(name, separator)
    if separator:
        raise UserError("--separator needs a Hugging Face tokenizer; bytes have a separator of their own.")
    return ByteTokenizer()
