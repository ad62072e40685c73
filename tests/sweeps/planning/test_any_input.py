"""Whatever a study file or a `--set` holds, the outcome is a plan or a `UserError`.

CI tries a fixed sample. `ATTNRES_FUZZ=20000 pytest tests/sweeps/planning/test_any_input.py` tries that many new ones.
"""

import contextlib
import json
import os
import tempfile
from pathlib import Path

import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import all_keys
from attnres_jax.config import RunConfig
from attnres_jax.records.study import StudyManifest
from attnres_jax.residuals.attnres import BlockSettings
from sweeps.folders.study_state import StudyState
from sweeps.placement.plan import make_plan
from sweeps.planning.layering import flatten, nest, parse_document
from sweeps.planning.study import load_study
from sweeps.planning.study_config import StudyConfig
from sweeps.planning.yaml_files import parse_yaml
from tests.support.helpers import SAMPLES

FUZZ = int(os.environ.get("ATTNRES_FUZZ", 0))
sampled = settings(
    max_examples=FUZZ or 60, derandomize=not FUZZ, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)

STUDY = """\
base:
  model: &model {blocks: 1, width: 8, heads: 1}
  data: {corpus: store, context: 16}
  optimizer: {schedule: wsd, warmup_steps: 2}
sizes: {a: {model: *model}}
variants: [prenorm, block]
horizons: [20]
tuning:
  protocol: equal
  lrs: [0.01, 2e-2, 0.04]
  settings: {optimizer.weight_decay: [0, 0.1]}
"""
RUN_KEYS = [".".join(path) for path in all_keys(RunConfig)]
RUN_KEYS += ["residual.scheme", "data.eval_corpora.x", *(f"residual.{name}" for name in BlockSettings.model_fields)]
STUDY_KEYS = [".".join(path) for path in all_keys(StudyConfig)]

# No text has a slash or is a folder, so none names a corpus, a parent or a plugin outside the samples.
words = st.sampled_from(["", "a", "block", "auto", "wsd", "muon", "store", "kimi_linear", "~nobody0", "\0", "é" * 300])
numbers = st.integers(-1, 8) | st.floats() | st.sampled_from([0.5, 1e-300, 1e18, 1e300, 10**30, 10**400])
scalars = st.none() | st.booleans() | numbers | words
values = st.one_of(
    scalars,
    st.lists(numbers, min_size=1, max_size=3),
    st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=2)),
)
prefixes = st.sampled_from(["", "base.", "sizes.a.", "tuning.settings."])
keys = st.sampled_from(STUDY_KEYS) | st.builds(str.__add__, prefixes, st.sampled_from(RUN_KEYS))
pieces = st.sampled_from(
    [
        *("[", "]", "{", "}", ",", ": ", "- ", "? ", "\n", "  ", "\t", "'", '"', "#", "|", "=", "~", "---\n", "%YAML "),
        *("&x ", "*x", "*model", "<<: ", "!!int ", "!!float ", "!!bool ", "!!binary ", "!!set ", "!!map ", "!x "),
        *("a", "1", "0x", "1e999", "._", "1:2.", "9" * 5000, "\0", '"\\ud800"', '"\\UFFFFFFFF"', "\ufeff"),
    ]
)
snippets = st.lists(pieces, max_size=6).map("".join)


def plan_or_refuse(content, assignments=()):
    """A study that can be planned must also give a manifest that can be stored and read again."""
    try:
        document = parse_document(content, "study", SAMPLES)
        json.dumps(make_plan(document, assignments).to_json(), allow_nan=False)
        study = load_study(document, assignments)
    except UserError:
        return False
    with tempfile.TemporaryDirectory() as folder:
        state = StudyState(study, Path(folder))
        state.update({})
        state.write_manifest()
        assert len(StudyManifest.read(Path(folder)).runs) == len(study.reported_runs())
    return True


def test_the_study_that_is_mangled_here_is_sound():
    assert plan_or_refuse(STUDY.encode())


@sampled
@given(st.lists(st.tuples(keys, values), min_size=1, max_size=2))
@example([("data.corpus", "é" * 300)])
@example([("train.init_from", "\0")])
@example([("tuning.settings.train.batch", [1e30, 1e300])])
def test_any_value_for_any_key(changes):
    plan_or_refuse(STUDY.encode(), [f"{key}={yaml.safe_dump(value)}" for key, value in changes])


@sampled
@given(st.integers(0, len(STUDY)), st.integers(0, 8), snippets.map(str.encode) | st.binary(max_size=3))
def test_any_edit_of_the_text(start, length, inserted):
    content = STUDY.encode()
    plan_or_refuse(content[:start] + inserted + content[start + length :])


@sampled
@given(snippets)
@example("!!float ")
@example("!!bool a")
@example("!!int [1]")
@example('"\\ud800"')
@example('"\\UFFFFFFFF"')
def test_any_yaml_gives_values_that_can_be_stored(text):
    with contextlib.suppress(UserError):
        json.dumps(parse_yaml(text, "text"), ensure_ascii=False).encode()


@sampled
@given(st.dictionaries(st.sampled_from(["a.a.a", "a.a.b", "a.b", "b.a", "b.b.a", "c"]), st.integers()), st.randoms())
def test_a_setting_means_the_same_wherever_its_key_is_split(flat, draw):
    written = {}
    for key, value in flat.items():
        section, _, rest = key.partition(".")
        if rest and draw.random() < 0.5:
            written.setdefault(section, {})[rest] = value
        else:
            written[key] = value
    assert flatten(nest(written)) == flat
