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
    rows = [{"size": f"d{width}_h{heads}", "loss": width + heads} for width in (15, 5) for heads in (0.7, 0.3)]
    runs = pd.concat(pd.DataFrame(rows).assign(variant=variant, flops=6e11) for variant in studies.TWO)
    result = studies.as_study(studies.fit(runs, tmp_path), "grid")
    assert result.figures()["architecture_grid"].axes[0].images[0].get_array().tolist() == [[5.3, 15.3], [5.7, 15.7]]
