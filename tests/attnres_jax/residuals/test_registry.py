"""What a name means when plugins come and go in one process."""

import hashlib
import os
import py_compile
from pathlib import Path

import jax
import numpy as np
import pytest

import attnres_jax
from attnres_jax import PreNorm, UserError, register_scheme
from attnres_jax.contract.suite import schemes_of
from attnres_jax.nn.params import bind
from attnres_jax.records import plugins
from attnres_jax.residuals import registry
from sweeps.planning.runs import plan_run
from tests.attnres_jax.records.test_plugins import claim_plugin
from tests.support.helpers import SAMPLES, make_config, make_model, random_weights


def write_plugin(path, name, mark=0):
    lines = ["import attnres_jax", f"class Mine(attnres_jax.PreNorm): mark = {mark}"]
    path.write_text("\n".join([*lines, f"attnres_jax.register_scheme({name!r}, Mine)"]))
    return str(path)


def plan(variant, *plugins):
    settings = {"variant": variant, "plugins": list(map(str, plugins)), "data.corpus": str(SAMPLES / "store")}
    return plan_run(make_config(settings))


@pytest.mark.parametrize("name", ["block", "delta"])
def test_no_built_in_name_can_be_taken(tmp_path, name):
    plugin = write_plugin(tmp_path / "mine.py", name)
    with pytest.raises(UserError, match="is a built-in scheme"):
        register_scheme(name, PreNorm)
    with pytest.raises(UserError, match="is a built-in scheme"):
        schemes_of(Path(plugin))
    for variant in (name, "prenorm"):
        with pytest.raises(UserError, match="is a built-in scheme"):
            plan(variant, plugin)


def test_a_stored_run_whose_plugin_took_a_built_in_name_opens_through_its_copy(sample_run, tmp_path):
    plugin = tmp_path / "mine.py"
    plugin.write_text("import attnres_jax\nattnres_jax.register_scheme('delta', attnres_jax.BlockAttnRes)")
    tokens = np.arange(8)[None]
    expected = attnres_jax.load(sample_run).logits(tokens)
    plugins.store(sample_run, *claim_plugin(sample_run, plugin, plugin.read_bytes(), scheme="delta"))
    plugin.unlink()
    np.testing.assert_array_equal(attnres_jax.load(sample_run, trust_plugins=True).logits(tokens), expected)


def test_a_run_cannot_name_the_scheme_of_a_plugin_that_it_does_not_list(tmp_path):
    plan("listed_once", write_plugin(tmp_path / "mine.py", "listed_once"))
    with pytest.raises(UserError, match=r"mine\.py, which this run does not list"):
        plan("listed_once")


def test_each_plugin_imports_its_helper_afresh_and_runs_again_once_that_changes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    helper = write_plugin(tmp_path / "shared_helper.py", "by_helper", mark=1)
    for name in ("first.py", "second.py"):
        (tmp_path / name).write_text("import shared_helper, wave")
        assert plan("by_helper", tmp_path / name).config.scheme_class.mark == 1
        assert list(registry.loaded(tmp_path / name).helpers) == [Path(helper)]
    write_plugin(Path(helper), "by_helper", mark=22)
    assert plan("by_helper", tmp_path / "first.py").config.scheme_class.mark == 22


PATCHES = """
import jax
import attnres_jax
from attnres_jax.model import decoder
from attnres_jax.layers.mlp import SwiGLU

plain_mlp, plain_call = SwiGLU.__init__, decoder.Decoder.__call__
SwiGLU.__init__ = lambda self, shape, settings: plain_mlp(self, shape, settings, 2 * shape.model.hidden_width)
decoder.Decoder.__call__ = lambda self, tokens: plain_call(self, tokens) + 100
attnres_jax.ReZero.seals = lambda self, index: True
jax.nn.tanh = jax.nn.relu
jax.config.update("jax_default_matmul_precision", "highest")
"""
REGISTERS = "attnres_jax.register_scheme('patched', attnres_jax.PreNorm)"


def test_a_plugins_patches_reach_its_own_models_and_no_other(tmp_path):
    def mean_logit(run):
        model = make_model(run.config)
        weights = random_weights(model, np.float32)
        return lambda: float(jax.jit(lambda weights: bind(model, weights)(np.arange(6)[None]))(weights).mean())

    def others():
        return jax.nn.tanh, jax.config.jax_default_matmul_precision, "seals" in vars(attnres_jax.ReZero)

    (tmp_path / "patch.py").write_text(PATCHES + REGISTERS)
    alone, untouched = plan("prenorm"), others()
    expected = mean_logit(alone)()
    patched, baseline = (plan(variant, tmp_path / "patch.py") for variant in ("patched", "prenorm"))
    assert baseline.account == alone.account
    assert patched.account.params == alone.account.params + 3 * 3 * 8 * 12

    of_patched, of_baseline = mean_logit(patched), mean_logit(baseline)
    assert of_patched() > 90
    assert others() == (jax.nn.relu, "highest", True)
    assert of_baseline() == expected
    assert others() == untouched


def test_a_patch_that_would_reach_the_wrong_runs_or_none_is_refused(tmp_path):
    (tmp_path / "patch.py").write_text(PATCHES + REGISTERS)
    (tmp_path / "only.py").write_text(PATCHES)
    other = write_plugin(tmp_path / "other.py", "other")
    with pytest.raises(UserError, match="would reach 'other' too"):
        plan("other", tmp_path / "patch.py", other)
    with pytest.raises(UserError, match="registers no scheme"):
        plan("prenorm", tmp_path / "only.py")
    with pytest.raises(UserError, match="two of them change"):
        plan("patched", tmp_path / "patch.py", tmp_path / "only.py")


def test_an_edited_plugin_runs_again_for_new_settings_whatever_bytecode_is_cached(tmp_path):
    plugin = write_plugin(tmp_path / "mine.py", "edited", mark=1)
    py_compile.compile(plugin)
    written = os.stat(plugin)
    config = make_config({"variant": "edited", "plugins": [plugin]})
    first_hash = hashlib.sha256(Path(plugin).read_bytes()).hexdigest()

    write_plugin(tmp_path / "mine.py", "edited", mark=2)
    os.utime(plugin, ns=(written.st_atime_ns, written.st_mtime_ns))
    assert make_model(config).residual.mark == 1
    assert registry.loaded(plugin).sha256 == first_hash
    assert make_model(make_config({"variant": "edited", "plugins": [plugin]})).residual.mark == 2


@pytest.mark.parametrize(("line", "cause"), [("x / 0", "ZeroDivisionError"), ("raise SystemExit(0)", "SystemExit")])
def test_a_plugin_that_fails_to_load_is_named_with_its_line(tmp_path, line, cause):
    (tmp_path / "broken.py").write_text(f"x = 1\n{line}\n")
    with pytest.raises(UserError, match=rf"failed to load at .*broken.py:2.*{cause}"):
        registry.load_plugin(tmp_path / "broken.py")


@pytest.mark.parametrize("scheme", registry.BUILT_IN.values())
def test_a_built_in_scheme_and_its_settings_are_public(scheme):
    for public in (scheme, scheme.settings_class):
        assert public.__name__ in attnres_jax.__all__
        assert getattr(attnres_jax, public.__name__) is public


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("delta", "Delta"),
        ("gated_residual", "GatedResidual"),
        ("identity_hc", "IdentityHC"),
        ("muddformer", "MUDDFormer"),
        ("rescaled", "DepthScaled"),
        ("shortcuts", "Shortcuts"),
    ],
)
def test_a_stored_plugin_may_import_a_scheme_through_rivals(module, name, tmp_path):
    lines = [
        "from attnres_jax import register_scheme",
        f"from attnres_jax.residuals.rivals.{module} import {name}",
        f"register_scheme('mine', {name})",
    ]
    (tmp_path / "mine.py").write_text("\n".join(lines))
    plugin = registry.load_plugin(tmp_path / "mine.py")
    assert plugin.schemes == {"mine": getattr(attnres_jax, name)}
    assert plugin.patches == []
