import pandas as pd

from tests.analysis.report import studies
from tests.analysis.report.studies import draw


def test_the_ring_marks_the_best_rate_at_which_every_seed_finished(tmp_path):
    trials = pd.DataFrame(
        {
            "lr": [0.01, 0.01, 0.02, 0.02, 0.04, 0.04],
            "loss": [2.2, 2.4, 2.0, 2.2, 1.5, None],
            "status": ["finished"] * 5 + ["diverged"],
        }
    ).assign(variant="block", size="s0", flops=1e19)
    result = studies.as_study(studies.fit(studies.ladder(studies.TWO, seeds=1), tmp_path), trials=trials)
    line, ring, crosses = draw(result, "lr_grids").axes[0].lines
    assert line.get_xydata().round(6).tolist() == [[0.01, 2.3], [0.02, 2.1]]
    assert ring.get_xydata().round(6).tolist() == [[0.02, 2.1]]
    assert list(crosses.get_xdata()) == [0.04]
