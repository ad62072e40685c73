"""The sources that are no file of the user's: a published table by its name, and a `DataFrame`."""

import numpy as np
import pandas as pd
import pytest

import analysis
from attnres_jax import UserError

# From DepthBench's own tables: the parameters in millions, and the losses of PreNorm and of Block.
LADDERS = {
    28: ([198, 296, 399, 502], [3.047, 2.890, 2.782, 2.700], [2.933, 2.804, 2.730, 2.660]),
    43: ([205, 293, 405, 504], [3.022, 2.873, 2.765, 2.700], [2.967, 2.812, 2.718, 2.659]),
    76: ([206, 294, 407, 504], [3.006, 2.874, 2.759, 2.694], [2.939, 2.884, 2.734, 2.672]),
}


def frame_of(ratio):
    params, prenorm, block = LADDERS[ratio]
    counts = {"params": np.array(params) * 10**6, "tokens": np.array([4, 6, 8, 10]) * 10**9}
    return pd.DataFrame({**counts, "prenorm": prenorm, "block": block})


@pytest.mark.parametrize(("where", "ratio"), [([], 43), (["Aspect_Ratio == 28"], 28), (["aspect_ratio == 76"], 76)])
def test_depthbench_gives_one_ladder_as_its_numbers_would_in_a_data_frame(where, ratio):
    published = analysis.fit("depthbench", where=[*where, "variant !~ hc", "variant != full"])
    assert published.multipliers.value.block == pytest.approx(analysis.fit(frame_of(ratio)).multipliers.value.block)
    assert any("aspect_ratio == 43" in warning for warning in published.warnings) == (not where)
    assert "DepthBench" in published.summary()


def test_depthbenchs_multiplier_is_near_the_shift_between_two_parallel_lines():
    params, prenorm, block = LADDERS[43]
    slope, _ = np.polyfit(np.log(np.array(params) * [4, 6, 8, 10]), np.log(prenorm), 1)
    shift = np.exp(np.mean(np.log(block) - np.log(prenorm)) / slope)
    assert analysis.fit("depthbench").multipliers.value.block == pytest.approx(shift, rel=0.02)


def test_a_filter_that_nothing_passes_lists_the_values_that_there_are():
    with pytest.raises(UserError, match="are: 28, 43, 76"):
        analysis.fit("depthbench", where="aspect_ratio == 5")


def test_several_of_its_ladders_are_not_taken_for_one():
    with pytest.raises(UserError, match="aspect_ratio"):
        analysis.fit("depthbench", where="aspect_ratio > 30")


def test_a_data_frame_may_be_indexed_or_merged_and_is_named_in_an_error():
    long = frame_of(43).melt(["params", "tokens"], var_name="variant", value_name="loss")
    expected = analysis.fit(frame_of(43)).multipliers.value.block
    assert analysis.fit(long.set_index("variant")).multipliers.value.block == expected
    assert analysis.fit([long[:4], long[4:]]).multipliers.value.block == expected
    with pytest.raises(UserError, match=r"^the DataFrame"):
        analysis.fit(long.drop(columns="loss"))
    assert "frame.csv" not in analysis.fit(long).summary()
