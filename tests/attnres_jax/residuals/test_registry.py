"""What a name means when plugins come and go in one process."""

import hashlib
import os
import py_compile
from pathlib import Path

import pytest

from attnres_jax import PreNorm, UserError, register_scheme
from attnres_jax.residuals import registry
from sweeps.planning.identity import plugin_entries
from tests.support.helpers import make_config, make_model


def write_plugin(path, name, mark=0):
    lines = ["import attnres_jax", f"class Mine(attnres_jax.PreNorm): mark = {mark}"]
    path.write_text("\n".join([*lines, f"attnres_jax.register_scheme({name!r}, Mine)"]))
    return str(path)


def test_a_plugin_shadows_a_newer_scheme_only_for_the_runs_that_list_it(tmp_path, capsys):
    plugins = [write_plugin(tmp_path / f"mine{mark}.py", "delta", mark) for mark in (1, 2)]
    first, second = (make_config({"variant": "delta", "plugins": [plugin]}) for plugin in plugins)
    built_in = make_config({"variant": "delta"})

    assert capsys.readouterr().err.count("'delta' shadows the built-in scheme") == 2
    assert [make_model(config).residual.mark for config in (first, second)] == [1, 2]
    assert type(make_model(built_in).residual) is registry.BUILT_IN["delta"]
    assert [bool(plugin_entries(config)) for config in (first, built_in)] == [True, False]


def test_a_scheme_of_the_first_release_cannot_be_shadowed():
    with pytest.raises(UserError, match="is a built-in scheme"):
        register_scheme("block", PreNorm)


def test_an_edited_plugin_runs_again_for_new_settings_whatever_bytecode_is_cached(tmp_path):
    plugin = write_plugin(tmp_path / "mine.py", "edited", mark=1)
    py_compile.compile(plugin)
    written = os.stat(plugin)
    config = make_config({"variant": "edited", "plugins": [plugin]})
    first_hash = hashlib.sha256(Path(plugin).read_bytes()).hexdigest()

    write_plugin(tmp_path / "mine.py", "edited", mark=2)
    os.utime(plugin, ns=(written.st_atime_ns, written.st_mtime_ns))
    assert make_model(config).residual.mark == 1
    assert registry.loaded_hash(Path(plugin)) == first_hash
    assert make_model(make_config({"variant": "edited", "plugins": [plugin]})).residual.mark == 2


@pytest.mark.parametrize(("line", "cause"), [("x / 0", "ZeroDivisionError"), ("raise SystemExit(0)", "SystemExit")])
def test_a_plugin_that_fails_to_load_is_named_with_its_line(tmp_path, line, cause):
    (tmp_path / "broken.py").write_text(f"x = 1\n{line}\n")
    with pytest.raises(UserError, match=rf"failed to load at .*broken.py:2.*{cause}"):
        registry.load_plugin(tmp_path / "broken.py")
