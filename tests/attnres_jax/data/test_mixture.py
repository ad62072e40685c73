import jax
import numpy as np
import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.data import batches
from attnres_jax.data.store import TokenStore
from attnres_jax.training.loop import train
from sweeps.planning.layering import Document
from sweeps.planning.runs import load_run
from tests.support.helpers import MICRO, attnres


@pytest.fixture
def plan(tmp_path):
    """Two corpora, of which one has only digits and the other only letters."""
    random = np.random.default_rng(0)
    for name, alphabet, count in (("digits.v1.txt", "0123456789", 8_000), ("letters.txt", "abc", 40_000)):
        (tmp_path / name).write_text("".join(random.choice(list(alphabet), count)))

    def plan(mixture, *assignments):
        return load_run(Document("run", MICRO | {"data.mixture": mixture}, tmp_path), assignments)

    return plan


def training_rows(run, steps, skip=0):
    windows = batches.training_windows(run.store, 16, 8, run.config.seed, skip)
    sharding = jax.sharding.make_single_device_sharding(jax.devices()[0])
    return np.concatenate([batches.load(run.store, "train", windows[step], 16, sharding) for step in range(steps)])


def test_windows_come_by_weight_each_whole_and_once_an_epoch(plan):
    run = plan({"digits.v1.txt": 3, "letters.txt": 1})
    rows = training_rows(run, steps=50)
    is_digits = (rows <= ord("9")).any(axis=1)
    assert is_digits.sum() == 300 and not (rows[is_digits] >= ord("a"))[rows[is_digits] < 256].any()
    assert set(is_digits.reshape(50, 8).sum(axis=1)) <= {5, 6, 7}
    assert len(np.unique(rows[is_digits], axis=0)) == 300
    np.testing.assert_array_equal(training_rows(run, steps=2, skip=21), rows[21:37])

    [digits] = [part.store for part in run.store.parts if part.name == "digits"]
    assert run.epochs == 0.75 * 80 / ((digits.lengths["train"] - 1) // 16)


def test_the_identity_follows_the_texts_and_the_shares_alone(plan, tmp_path):
    identity = plan({"digits.v1.txt": 3, "letters.txt": 1}).identity
    (tmp_path / "moved.txt").write_text((tmp_path / "digits.v1.txt").read_text())
    assert plan({"letters.txt": 0.25, "moved.txt": 0.75}).identity == identity
    assert plan({"digits.v1.txt": 1, "letters.txt": 3}).identity != identity
    alone = plan({"digits.v1.txt": 1, "letters.txt": 3}, f"data.corpus={tmp_path / 'letters.txt'}")
    assert isinstance(alone.store, TokenStore) and alone.identity == plan({"letters.txt": 2}).identity


def test_what_cannot_be_mixed_is_refused(plan, tmp_path):
    (tmp_path / "copy.txt").write_text((tmp_path / "letters.txt").read_text())
    for split in ("train", "validation"):
        np.save(tmp_path / f"{split}.npy", np.arange(100 + len(split), dtype=np.uint16))
    attnres(
        "prepare", tmp_path / "train.npy", tmp_path / "validation.npy", "--out", tmp_path / "ids", "--vocab-size=300"
    )
    for mixture, message in [
        ({"letters.txt": 1, "ids": 1}, "different tokenizers"),
        ({"letters.txt": 1, "copy.txt": 1}, "the same text"),
        ({"letters.txt": 1, "gone.txt": 1}, "data.mixture: .*gone.txt does not exist"),
        ({"letters.txt": 1, "digits.v1.txt": 0}, "greater than 0"),
    ]:
        with pytest.raises(UserError, match=message):
            plan(mixture)
    with pytest.raises(UserError, match="needs to know the separator"):
        plan({"ids": 1}, "data.mask_documents=true")


@pytest.mark.slow
def test_a_run_resumes_exactly_and_validates_on_each_corpus_and_on_the_weighted_whole(plan, tmp_path):
    run = plan({"digits.v1.txt": 3, "letters.txt": 1}, "train.steps=60", "data.mask_documents=true")

    def train_until(folder, stop):
        (tmp_path / folder).mkdir(exist_ok=True)
        return train(run.config, run.store, run.account, run.identity, tmp_path / folder, lambda step: step == stop)

    whole = train_until("whole", None)
    assert train_until("stopped", 7) is None
    resumed = train_until("stopped", None)

    assert (resumed.resumed_from_step, resumed.val_loss) == (7, whole.val_loss)
    digits, letters = whole.eval_corpora["digits"].loss, whole.eval_corpora["letters"].loss
    assert whole.val_loss == pytest.approx(0.75 * digits + 0.25 * letters)
    assert np.log(3) < letters < np.log(10) < digits
