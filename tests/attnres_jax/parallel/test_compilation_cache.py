import os
import subprocess
import sys

import pytest

PROGRAM = """
from attnres_jax.parallel import runtime
runtime.configure()
import jax
print(jax.jit(lambda x: 2 * x)(21))
"""


@pytest.mark.slow
def test_a_half_written_entry_is_compiled_again_without_a_warning(tmp_path):
    env = {**os.environ, "JAX_COMPILATION_CACHE_DIR": str(tmp_path)}

    def run():
        return subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True, check=True)

    run()
    entries = list(tmp_path.glob("*-cache"))
    assert entries
    for entry in entries:
        os.truncate(entry, entry.stat().st_size // 2)

    again = run()
    assert again.stdout == "42\n"
    assert "compilation cache" not in again.stderr
