import itertools

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from attnres_jax.model.pipeline_schedule import PipelineSchedule

TRAFFIC_COLUMNS = ("blocks", "block_size", "ranks", "virtual_stages", "uncached", "cached")
# The last two columns are the tensors that a tick sends without the cache and with it, as in docs/guides/sharding.md.
TRAFFIC = [(16, 4, 4, 1, 7, 7), (16, 4, 4, 2, 8, 4), (16, 4, 4, 4, 9, 3), (13, 3, 4, 2, 9, 5)]


def schedule_of(blocks, block_size, ranks, virtual_stages, cache, groups=1):
    """Returns the schedule of Block AttnRes, which seals its carry every `block_size` sublayers."""
    sublayers = 2 * blocks
    sealed_at = tuple(range(0, sublayers, block_size))
    return PipelineSchedule(sublayers, sealed_at, ranks, virtual_stages, microbatches=groups * ranks, cache=cache)


@given(st.integers(2, 20), st.integers(1, 7), st.integers(2, 4), st.integers(1, 4), st.booleans(), st.integers(1, 3))
def test_every_chunk_gets_the_whole_history_of_its_microbatch(blocks, block_size, ranks, virtual_stages, cache, groups):
    """Plays the pipeline through, with the pair (microbatch, site) in place of each entry of a history."""
    assume(ranks * virtual_stages <= blocks)
    schedule = schedule_of(blocks, block_size, ranks, virtual_stages, cache, groups)
    assert list(itertools.chain(*schedule.sites)) == list(range(2 * blocks))

    def history_before(site, microbatch):
        return [(microbatch, sealed) for sealed in schedule.sealed_at if sealed < site]

    done_at = {}
    inbox = {}
    kept = {}
    for tick in range(schedule.ticks):
        outbox = {}
        for rank in range(ranks):
            is_active, chunk, microbatch, slot = schedule.place(tick, rank)
            if not is_active:
                continue
            sites = schedule.sites[chunk]
            if chunk > 0:
                sender, window = inbox[rank]
                from_cache = kept.get((rank, slot), [])[: schedule.window_start(chunk - 1)]
                assert sender == (microbatch, chunk - 1)
                assert from_cache + window == history_before(sites.start, microbatch)

            history = history_before(sites.stop, microbatch)
            window = history[schedule.window_start(chunk) :][: schedule.window]
            outbox[(rank + 1) % ranks] = ((microbatch, chunk), window)
            kept[rank, slot] = history[: schedule.cached]
            assert (microbatch, chunk) not in done_at
            done_at[microbatch, chunk] = tick
        inbox = outbox

    microbatches = range(schedule.microbatches)
    assert set(done_at) == set(itertools.product(microbatches, range(schedule.chunks)))
    assert schedule.finishing_ticks() == [done_at[microbatch, schedule.chunks - 1] for microbatch in microbatches]


@pytest.mark.parametrize(TRAFFIC_COLUMNS, TRAFFIC)
def test_the_cache_shrinks_the_window(blocks, block_size, ranks, virtual_stages, uncached, cached):
    def tensors_per_tick(cache):
        return 1 + schedule_of(blocks, block_size, ranks, virtual_stages, cache).window

    assert tensors_per_tick(cache=False) == uncached
    assert tensors_per_tick(cache=True) == cached
