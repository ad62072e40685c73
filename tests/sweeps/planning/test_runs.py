import re

import pytest

from attnres_jax.base.errors import UserError
from sweeps.planning.layering import read_document
from sweeps.planning.runs import load_run, warn_of_repetition


def tiny(*assignments):
    return load_run(read_document("tiny", ["runs"]), assignments)


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        ("model.kv_heads=3", "must divide heads"),
        ("model.head_dim=5", "must be even"),
        ("model.backbone=kimi_linear model.mlp_width=8", "no use for 'kv_heads'"),
        ("model.kimi.experts=16", "no use for 'kimi.experts'"),
        ("model.kimi.experts=4", "exceeds experts"),
        ("model.vocab_size=100", "below the corpus's"),
        ("variant=block residual.heads=5", "must divide the width"),
        ("variant=full residual.sublayers_per_block=2", "unknown key"),
        ("variant=full residual.query=none residual.key_norm=false", "no meaning"),
        ("variant=mrla residual.head_size=5", "must divide the width"),
        ("variant=mhc_lite residual.streams=9", "residual.streams"),
        ("train.accumulate=17", "must not exceed batch"),
        ("mesh.fsdp=3", "must divide model.width"),
        ("mesh.tensor=4", "must divide model.kv_heads"),
        ("mesh.expert=2", "needs a model with experts"),
        ("mesh.stage=2 mesh.tensor=2", "not with tensor or expert"),
        ("mesh.stage=4 pipeline.virtual_stages=3", "exceeds model.blocks"),
        ("mesh.stage=4 pipeline.microbatches=2", "multiple of mesh.stage"),
        ("pipeline.microbatches=2", "need mesh.stage"),
        ("optimizer.cooldown=0.5", "needs `schedule: wsd`"),
        ("optimizer.schedule=wsd optimizer.cooldown=0.95", "more than 1"),
        ("train.init_from=nowhere", "nowhere is not a run's folder"),
        ("plugins=[nowhere.py]", "not a Python file"),
        ("train.steps", "KEY=VALUE"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_when_read(assignments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        tiny(*assignments.split())


def test_repeating_data_gives_a_warning(tmp_path, capsys):
    (tmp_path / "text").write_text("x" * 16_170)
    repeating = tiny(f"data.corpus={tmp_path / 'text'}")
    assert repeating.epochs == pytest.approx(2.0, abs=0.01)
    warn_of_repetition([tiny()])
    assert "warning" not in capsys.readouterr().err
    warn_of_repetition([repeating, tiny()])
    assert "warning: 1 of 2 runs repeat their training data, for up to 2 epochs" in capsys.readouterr().err
