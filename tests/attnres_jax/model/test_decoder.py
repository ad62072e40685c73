from tests.support.helpers import KIMI, make_config, make_model


def test_kimi_linear_interleaves_three_to_one_and_ends_on_mla():
    model = make_model(make_config(KIMI, {"model.blocks": 6}))
    names = [type(sublayer).__name__ for sublayer in model.sublayers]
    assert names[::2] == ["KDA", "KDA", "KDA", "MLA", "KDA", "MLA"]
    assert names[1::2] == ["SwiGLU"] + ["MoE"] * 5
