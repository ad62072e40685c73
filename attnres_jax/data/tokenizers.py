"""Text to tokens."""

import hashlib

import numpy as np
from jaxtyping import UInt

from attnres_jax.data.store import Vocabulary

BYTES = Vocabulary("bytes", 257, separator=256, fingerprint=hashlib.sha256(b"bytes+separator").hexdigest())


def encode_bytes(document: bytes) -> UInt[np.ndarray, " tokens"]:
    """The document's bytes, then the separator."""
    return np.append(np.frombuffer(document, np.uint8), BYTES.separator).astype(BYTES.dtype)
