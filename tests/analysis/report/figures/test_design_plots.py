import pandas as pd

from tests.analysis.report import studies


def test_the_block_size_figure_orders_by_block_size(tmp_path):
    runs = pd.DataFrame({"variant": ["prenorm", "eight", "full"], "loss": [2.0, 1.95, 1.9], "size": "a", "flops": 6e11})
    result = studies.as_study(studies.fit(runs, tmp_path), "block_size")
    selected = result._findings.selection.runs
    selected["sublayers_per_block"] = selected.variant.map({"eight": 8, "full": 1})
    lines = result.figures()["block_size"].axes[0].lines
    assert lines[0].get_xydata().tolist() == [[1, 1.9], [8, 1.95]]
    assert list(lines[-1].get_ydata()) == [2.0, 2.0]


def test_the_grid_figure_puts_each_shape_in_its_cell(tmp_path):
    losses = {"d15_h0.7": 3.4, "d15_h0.3": 3.2, "d5_h0.7": 3.3, "d5_h0.3": 3.1}
    rows = [{"size": size, "loss": loss} for size, loss in losses.items()]
    runs = pd.concat(pd.DataFrame(rows).assign(variant=variant, flops=6e11) for variant in studies.TWO)
    result = studies.as_study(studies.fit(runs, tmp_path), "grid")
    assert result.figures()["architecture_grid"].axes[0].images[0].get_array().tolist() == [[3.1, 3.2], [3.3, 3.4]]
