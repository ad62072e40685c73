"""Text to tokens and back, either byte by byte or with a Hugging Face tokenizer."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, Protocol

import numpy as np
from jaxtyping import UInt

from attnres_jax.base.errors import UserError, import_extra
from attnres_jax.records.store import Vocabulary

Tokens = UInt[np.ndarray, " tokens"]

BYTES = "bytes"
UNKNOWN = "unknown"
TOKENIZER_FILE = "tokenizer.json"
_BYTE_SEPARATOR = 256
_USUAL_SEPARATORS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class Tokenizer(Protocol):
    """What preparing, generating and scoring need of a tokenizer. Its separator is the token that ends a document."""

    vocabulary: Vocabulary

    def encode(self, documents: Sequence[bytes]) -> list[Tokens]:
        """Returns the tokens of each UTF-8 document, followed by the separator."""
        ...

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the text that the tokens stand for. Separators stand for nothing."""
        ...

    def count_bytes(self, tokens: Sequence[int]) -> int:
        """Returns how many bytes of UTF-8 the tokens stand for, from which bits per byte follow."""
        ...


class ByteTokenizer:
    """Each byte is a token, and one more token is the separator."""

    vocabulary = Vocabulary(
        name=BYTES,
        size=_BYTE_SEPARATOR + 1,
        separator=_BYTE_SEPARATOR,
        fingerprint=hashlib.sha256(b"bytes+separator").hexdigest(),
        dtype="uint16",
    )

    def encode(self, documents: Sequence[bytes]) -> list[Tokens]:
        dtype = self.vocabulary.numpy_dtype
        separator = np.array([_BYTE_SEPARATOR], dtype)
        return [np.concatenate([np.frombuffer(document, np.uint8), separator], dtype=dtype) for document in documents]

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the text, with U+FFFD for bytes that are not valid UTF-8."""
        return bytes(token for token in tokens if token < _BYTE_SEPARATOR).decode(errors="replace")

    def count_bytes(self, tokens: Sequence[int]) -> int:
        return sum(token < _BYTE_SEPARATOR for token in tokens)


class HuggingFaceTokenizer:
    """A tokenizer of the `tokenizers` library.

    Args:
        name: A name on the Hugging Face hub, a `tokenizer.json`, or the folder that holds one.
        separator: The text or the id of the token that ends a document. By default it is the end-of-text token.
    """

    def __init__(self, name: str, separator: str | int | None) -> None:
        loader = _import_tokenizers().Tokenizer
        file = _tokenizer_file(name)
        try:
            loaded = loader.from_pretrained(name) if file is None else loader.from_file(str(file))
            self._compiled = loaded.compile()
        except Exception as error:  # The library and the hub's client raise errors of many kinds.
            raise UserError(f"Cannot load the tokenizer '{name}': {str(error).splitlines()[0]}") from None

        self.definition: str = loaded.to_str() if file is None else file.read_text("utf-8")
        """What its `tokenizer.json` holds."""
        self._separator = self._find_separator(separator)
        self.separator_text: str = self._compiled.id_to_token(self._separator)
        ids = self._compiled.get_vocab()
        size = max(ids.values()) + 1
        self.vocabulary = Vocabulary(
            name=name if file is None else str(file.absolute()),
            size=size,
            separator=self._separator,
            fingerprint=_fingerprint(ids, json.loads(loaded.to_str()), self._separator),
            dtype=_dtype_for(size),
        )

    def encode(self, documents: Sequence[bytes]) -> list[Tokens]:
        """Tokenizes on all cores. A document that spells out a special token gets plain tokens for it."""
        texts = [document.decode() for document in documents]
        encodings = self._compiled.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=True, padding=None, truncation=None
        )
        dtype = self.vocabulary.numpy_dtype
        return [np.append(encoding.ids, self._separator).astype(dtype) for encoding in encodings]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._compiled.decode([token for token in tokens if token != self._separator])

    def count_bytes(self, tokens: Sequence[int]) -> int:
        # A character that is cut in two decodes to U+FFFD, which is longer than the piece that it stands for.
        text = self.decode(tokens).replace("\ufffd", "?")
        return len(text.encode())

    def _find_separator(self, separator: str | int | None) -> int:
        if isinstance(separator, int):
            separator = self._compiled.id_to_token(separator)
        candidates = [separator] if separator else _USUAL_SEPARATORS
        for token in candidates:
            token_id = self._compiled.token_to_id(token)
            if token_id is not None:
                return token_id
        raise UserError(f"The tokenizer has no token '{candidates[0]}'. Name one with --separator.")


def load_tokenizer(name: str, separator: str | None = None) -> Tokenizer:
    """Returns the tokenizer that a user names: `bytes`, or anything that `HuggingFaceTokenizer` takes."""
    if name != BYTES:
        return HuggingFaceTokenizer(name, separator)
    if separator:
        raise UserError("--separator needs a Hugging Face tokenizer; bytes have a separator of their own.")
    return ByteTokenizer()


def unknown_vocabulary(size: int) -> Vocabulary:
    """Returns the vocabulary of token files that came without their tokenizer."""
    fingerprint = hashlib.sha256(f"{UNKNOWN}:{size}".encode()).hexdigest()
    return Vocabulary(name=UNKNOWN, size=size, separator=None, fingerprint=fingerprint, dtype=_dtype_for(size))


def tokenizer_of(vocabulary: Vocabulary) -> Tokenizer:
    """Loads the tokenizer that made a store, and checks that it has not changed since."""
    if vocabulary.separator is None:
        raise UserError("The run's token files came without a tokenizer. Give `attnres prepare` their --tokenizer.")
    tokenizer: Tokenizer
    if vocabulary.name == BYTES:
        tokenizer = ByteTokenizer()
    else:
        tokenizer = HuggingFaceTokenizer(vocabulary.name, vocabulary.separator)
    if tokenizer.vocabulary.fingerprint != vocabulary.fingerprint:
        raise UserError(f"The tokenizer '{vocabulary.name}' has changed since the corpus was prepared.")
    return tokenizer


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """Returns the tokens of a prompt. They start with a separator, as every document in training follows one."""
    try:
        document = text.encode()
    except UnicodeEncodeError:
        raise UserError(f"The prompt {text[:40]!r} is not valid UTF-8.") from None
    (encoded,) = tokenizer.encode([document])
    *tokens, separator = encoded.tolist()
    return [separator, *tokens]


def _dtype_for(size: int) -> Literal["uint16", "uint32"]:
    return "uint16" if size <= 2**16 else "uint32"


def _import_tokenizers() -> ModuleType:
    """Imports the library. Images for accelerators come with a version that is too old, which must be told apart."""
    library = import_extra("tokenizers", "data")
    if not hasattr(library.Tokenizer, "compile"):
        raise UserError(
            f"This needs tokenizers 1.0 or newer, and {library.__version__} is installed. "
            "Run: pip install 'tokenizers>=1.0'"
        )
    return library


def _tokenizer_file(name: str) -> Path | None:
    """Returns the local file that `name` stands for, or None if it is a name on the hub."""
    path = Path(name)
    if path.is_dir():
        return path / TOKENIZER_FILE
    if path.is_file() or path.suffix == ".json":
        return path
    return None


def _fingerprint(ids: dict[str, int], definition: dict[str, Any], separator: int) -> str:
    """Hashes what a tokenizer does. The layout of its file changes between versions of the library."""
    rules = {key: definition.get(key) for key in ("normalizer", "pre_tokenizer")}
    description = json.dumps([sorted(ids.items()), rules, separator], sort_keys=True)
    return hashlib.sha256(description.encode()).hexdigest()
