"""Every way in which a text can end. The model here recites the alphabet, so each expected text is plain to see."""

import pytest

from attnres_jax.data.tokenizers import ByteTokenizer, encode_prompt
from attnres_jax.inference.generation import Continuation, StopReason, StopRule, extend_until_stopped
from attnres_jax.inference.scoring import Predictor
from tests.attnres_jax.inference.direct import AlphabetGenerator
from tests.support.helpers import make_config, make_program

# The prompt, the rule, the text and the reason. A prompt has one token more than it has letters.
CASES = [
    ("w", StopRule(9), "xyz", StopReason.SEPARATOR),
    ("z", StopRule(9), "", StopReason.SEPARATOR),
    ("w", StopRule(4, context=5), "xyz", StopReason.SEPARATOR),
    ("w", StopRule(3), "xyz", StopReason.MAX_NEW_TOKENS),
    ("a", StopRule(0), "", StopReason.MAX_NEW_TOKENS),
    ("abc", StopRule(3, context=6), "def", StopReason.MAX_NEW_TOKENS),
    ("abc", StopRule(4, context=6), "def", StopReason.CONTEXT),
    ("abcde", StopRule(4, context=6), "f", StopReason.CONTEXT),
    ("a", StopRule(20, stop_strings=["def"]), "bc", StopReason.STOP_STRING),
    ("a", StopRule(20, stop_strings=["k", "e", "cde"]), "b", StopReason.STOP_STRING),
    ("a", StopRule(20, stop_strings=["b"]), "", StopReason.STOP_STRING),
    ("a", StopRule(3, context=4, stop_strings=["d"]), "bc", StopReason.STOP_STRING),
    ("a", StopRule(3, stop_strings=["de"]), "bcd", StopReason.MAX_NEW_TOKENS),
    ("a", StopRule(2, stop_strings=["", "a", "ab"]), "bc", StopReason.MAX_NEW_TOKENS),
    ("x", StopRule(9, stop_strings=["za"]), "yz", StopReason.SEPARATOR),
]
EXPECTED = [(text, reason) for _, _, text, reason in CASES]


def start_all():
    tokenizer = ByteTokenizer()
    return [Continuation(encode_prompt(tokenizer, prompt), rule, tokenizer) for prompt, rule, _, _ in CASES]


def outcomes(continuations):
    return [(continuation.text, continuation.stop) for continuation in continuations]


def test_each_text_of_a_mixed_batch_ends_by_its_own_rule_and_the_last_one_ends_the_batch():
    batch = start_all()
    generator = AlphabetGenerator()
    extend_until_stopped(batch, generator.stream([continuation.prompt for continuation in batch], 99))
    assert outcomes(batch) == EXPECTED
    assert generator.steps == len("bcdef")


@pytest.mark.parametrize("batch", [1, 4, 20])
def test_the_same_texts_come_from_batches_that_are_refilled_while_the_context_slides(batch):
    predictor = Predictor(make_program(make_config({"data.context": 3})), {}, 257, batch)
    predictor.generator = AlphabetGenerator()
    continuations = start_all()
    predictor.generate(continuations)
    assert outcomes(continuations) == EXPECTED
