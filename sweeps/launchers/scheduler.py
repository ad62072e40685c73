"""What the launchers share: running a scheduler's command, the notice to ask for, and shipping a study to its hosts."""

import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import is_remote, locate
from attnres_jax.data.corpus import open_corpus
from attnres_jax.records.files import COMPILED
from attnres_jax.training.layout import least_bytes
from sweeps.folders.run_claim import LAUNCHED
from sweeps.folders.study_state import StudyState
from sweeps.planning.layering import read_document
from sweeps.planning.runs import Run
from sweeps.planning.study import Study, load_study
from sweeps.process.stop_request import StopRequest
from sweeps.running.plugin_check import check_plugins

CACHE = "JAX_COMPILATION_CACHE_DIR"
_SECONDS_FOR_ANY_RUN = 180
# A cautious rate for a shared file system or a bucket.
_BYTES_PER_SECOND = 100e6


def require(program: str) -> None:
    """Refuses to go on if a scheduler's program is not installed, before anything has been written."""
    if shutil.which(program) is None:
        raise UserError(f"{program} is not on the PATH. Add --dry-run to see what would be run.")


def set_options(assignments: Sequence[str]) -> list[str]:
    """Returns the arguments that pass these `KEY=VALUE` texts on to another `attnres` command."""
    return [f"--set={assignment}" for assignment in assignments]


def run(command: Sequence[str], dry_run: bool, script: str | None = None) -> str:
    """Runs a command, and raises an `OSError` if it fails.

    Args:
        command: The program and its arguments, which no shell interprets.
        dry_run: Whether only to print it, in a form that a shell would take.
        script: What the command reads on stdin.

    Returns:
        The command's output if it was given a script. Otherwise the output passes through, and this is empty.
    """
    if dry_run:
        here_document = "" if script is None else f" <<'END_OF_SCRIPT'\n{script}END_OF_SCRIPT"
        print(shlex.join(command) + here_document)
        return ""
    output = None if script is None else subprocess.PIPE
    done = subprocess.run(command, input=script, stdout=output, text=True, check=False)
    if done.returncode:
        raise OSError(f"{command[0]} ended with status {done.returncode}.")
    return done.stdout or ""


def worker_environment(out: str) -> dict[str, str]:
    """Returns what tells a worker when it was launched, and where compiled programs outlive its host."""
    return {LAUNCHED: str(int(time.time())), CACHE: f"{out.rstrip('/')}/{COMPILED}"}


def seconds_to_save(runs: Iterable[Run]) -> int:
    """Returns the time in which the largest of these runs should be able to end its step and save."""
    largest = max(least_bytes(run.config, run.account) for run in runs)
    return _SECONDS_FOR_ANY_RUN + int(largest / _BYTES_PER_SECOND)


class Shipment(NamedTuple):
    """What a host needs in order to sweep a study, or to check that it could."""

    study: Study

    bucket_folder: Path | None
    """The study's folder, if this machine can look into it."""

    files: list[Path]
    """The study file and its plugins, which must be put into the host's working directory."""

    arguments: list[str]
    """Those of `attnres` there."""

    environment: dict[str, str]


def prepare_shipment(source: str, out: str, assignments: Sequence[str], dry_run: bool, doctor: bool) -> Shipment:
    """Checks a study and its buckets. A corpus on a disk need only exist for the hosts.

    Args:
        source: The name of a preset or the path of a study file.
        out: The study's folder as the hosts see it: a `gs://` URL, or an absolute path that they share.
        assignments: Texts of the form `KEY=VALUE`, as `--set` takes them.
        dry_run: Whether to leave the buckets unchecked, as one must who is `offline`.
        doctor: Whether the hosts are to run the doctor, in place of the sweep.
    """
    if not out.startswith(("gs://", "/")):
        raise UserError("--out must be a gs:// folder, or an absolute path that all workers share.")
    study = load_study(read_document(source, ["studies"]), assignments, need_corpus=False)
    folder = None if dry_run or not is_remote(out) else locate(out)
    if folder is not None:
        StudyState(study, folder).prepare_folder()
    for run in [] if dry_run else study.cells.values():
        for corpus in filter(is_remote, run.config.data.weights):
            open_corpus(corpus)
    check_plugins(study.cells.values(), StopRequest())

    files = sorted({Path(plugin) for run in study.cells.values() for plugin in run.config.plugins})
    source_on_host = source
    if Path(source).is_file():
        files.insert(0, Path(source).absolute())
        source_on_host = f"./{Path(source).name}"
    if len({file.parent for file in files}) > 1:
        raise UserError("Plugins are copied beside the study file, so they must stand beside it here.")
    command = ["doctor", f"--study={source_on_host}"] if doctor else ["sweep", source_on_host]
    arguments = [*command, f"--out={out}", *set_options(assignments)]
    return Shipment(study, folder, files, arguments, worker_environment(out))


def parse_pairs(option: str, texts: Sequence[str], key_pattern: str) -> dict[str, str]:
    """Reads the values of a repeatable option of the form `KEY=VALUE`."""
    pairs = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals or not re.fullmatch(key_pattern, key):
            raise UserError(f"{option} takes KEY=VALUE, got '{text}'.")
        pairs[key] = value
    return pairs


def parse_environment(texts: Sequence[str]) -> dict[str, str]:
    """Reads the values of `--env`."""
    return parse_pairs("--env", texts, key_pattern=r"[A-Za-z_][A-Za-z0-9_]*")
