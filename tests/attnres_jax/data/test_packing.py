from attnres_jax.config import DataConfig
from attnres_jax.data import packing
from tests.attnres_jax.data.stores import CONTEXT, counting_store


def test_each_fingerprint_follows_its_own_cause(tmp_path):
    data = DataConfig(context=CONTEXT, eval_tokens=40)
    base = packing.fingerprints(counting_store(tmp_path / "a"), data)

    def changed(other_store, **settings):
        other = packing.fingerprints(other_store, data.model_copy(update=settings))
        return {key for key in base if base[key] != other[key]}

    assert changed(counting_store(tmp_path / "moved")) == set()
    assert changed(counting_store(tmp_path / "b", first=1)) == {"corpus"}
    assert changed(counting_store(tmp_path / "c", tokenizer="other")) == {"tokenizer"}
    assert changed(counting_store(tmp_path / "a"), eval_tokens=80) == {"eval_set"}
    assert changed(counting_store(tmp_path / "a"), context=2) == {"packing", "eval_set"}
