import sys
from types import SimpleNamespace

import numpy as np
import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.data.tokenizers import load_tokenizer


def test_an_old_library_is_refused_with_the_version_that_is_needed(monkeypatch):
    class TokenizerWithoutCompile:
        pass

    old = SimpleNamespace(__version__="0.23.3", Tokenizer=TokenizerWithoutCompile)
    monkeypatch.setitem(sys.modules, "tokenizers", old)
    with pytest.raises(UserError, match=r"tokenizers 1\.0 or newer, and 0\.23\.3 is installed"):
        load_tokenizer("tokenizer.json")


@pytest.mark.slow
def test_gpt2_by_name_and_a_spelled_out_special_token():
    """Downloads the tokenizer from the Hugging Face hub."""
    tokenizer = load_tokenizer("openai-community/gpt2")
    hello, literal = tokenizer.encode([b"Hello world", b"a<|endoftext|>b"])
    assert hello.tolist() == [15496, 995, 50256]
    assert literal.tolist().index(50256) == len(literal) - 1
    assert (tokenizer.vocabulary.size, hello.dtype) == (50257, np.uint16)
