from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from attnres_jax.data import overlap


class InPieces:
    """A store that streams its documents in pieces of a given length, with 0 as the separator."""

    def __init__(self, documents, length):
        self.documents = documents
        self.length = length

    def stream(self, split):
        tokens = np.array([token for document in self.documents[split] for token in (*document, 0)], np.int32)
        return (tokens[start : start + self.length] for start in range(0, len(tokens), self.length))


DOCUMENTS = st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=4), max_size=12)


@given(DOCUMENTS, DOCUMENTS, st.integers(1, 9), st.integers(1, 14))
def test_the_count_is_that_of_comparing_all_documents(train, validation, length, limit):
    with mock.patch.object(overlap, "MAX_VALIDATION_DOCUMENTS", limit):
        store = InPieces({"train": train, "validation": validation}, length)
        found = overlap.count_overlap(store, store, separator=0)
    checked = validation[:limit]
    assert found == (len(checked), sum(document in train for document in checked), checked == validation)
