import types

import grain
import pytest

from attnres_jax.data.batches import identity_entries, windows_at


def grains_order(positions, count, seed):
    """Grain's own order."""
    epochs = grain.MapDataset.range(count).shuffle(seed=seed).repeat()
    return [epochs[position] for position in positions]


def is_affected(count, windows):
    store = types.SimpleNamespace(lengths={"train": count + 1})
    return bool(identity_entries(store, 1, windows))


@pytest.mark.parametrize("power", range(8, 37))
@pytest.mark.parametrize("excess", [0, 1, 2])
def test_the_identity_changes_exactly_where_the_order_first_differs_from_grains(power, excess):
    count = 2**power + excess
    positions = [*range(5), *range(count - 3, count + 3)]
    ours = [windows_at(range(position, position + 1), count, seed=7)[0] for position in positions]
    theirs = grains_order(positions, count, seed=7)
    for seen, position in enumerate(positions, 1):
        assert is_affected(count, position + 1) == (ours[:seen] != theirs[:seen])


def test_no_window_is_missing_at_a_count_where_grain_loses_one():
    count = 4**8 + 1
    first, last = grains_order([0, count - 1], count, seed=0)
    assert first == last
    for epoch in range(2):
        assert sorted(windows_at(range(epoch * count, (epoch + 1) * count), count, seed=0)) == list(range(count))


def test_no_two_seeds_share_an_epoch():
    count = 1000
    assert grains_order(range(count, count + 8), count, seed=0) == grains_order(range(8), count, seed=1)
    starts = [range(epoch * count, epoch * count + 8) for epoch in range(10)]
    assert len({tuple(windows_at(start, count, seed)) for start in starts for seed in range(10)}) == 100
