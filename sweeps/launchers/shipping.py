"""Getting a study to hosts that do not share this machine's files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import offline
from sweeps.launchers import scheduler
from sweeps.planning.layering import read_document
from sweeps.planning.study import Study, load_study
from sweeps.process.stop_request import StopRequest
from sweeps.running.plugin_check import check_plugins


class Shipment(NamedTuple):
    """What a host needs in order to sweep a study."""

    study: Study

    files: list[Path]
    """The study file and its plugins, which must be put into the host's working directory."""

    arguments: list[str]
    """Those of `attnres` there."""


def prepare_shipment(source: str, out: str, assignments: Sequence[str], dry_run: bool) -> Shipment:
    """Checks a study, whose corpus need only exist for the hosts.

    Args:
        source: The name of a preset or the path of a study file.
        out: The study's folder as the hosts see it: a `gs://` URL, or an absolute path that they share.
        assignments: Texts of the form `KEY=VALUE`, as `--set` takes them.
        dry_run: Whether no bucket may be contacted.
    """
    with offline(dry_run):
        study = load_study(read_document(source, ["studies"]), assignments, need_corpus=False)
    if not out.startswith(("gs://", "/")):
        raise UserError("--out must be a gs:// folder, or an absolute path that all workers share.")
    check_plugins(study.cells.values(), StopRequest())

    files = sorted({Path(plugin) for run in study.cells.values() for plugin in run.config.plugins})
    source_on_host = source
    if Path(source).is_file():
        files.insert(0, Path(source).absolute())
        source_on_host = f"./{Path(source).name}"
    if len({file.parent for file in files}) > 1:
        raise UserError("Plugins are copied beside the study file, so they must stand beside it here.")
    return Shipment(study, files, ["sweep", source_on_host, f"--out={out}", *scheduler.set_options(assignments)])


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
