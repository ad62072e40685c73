"""Sweeping a study on a Cloud TPU VM, by starting the same sweep on each of its workers through gcloud."""

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path

from attnres_jax.base.errors import UserError
from attnres_jax.parallel import hosts
from sweeps.launchers import shell
from sweeps.planning.layering import read_document
from sweeps.planning.study import Study, load_study
from sweeps.process.stopping import StopRequest
from sweeps.running.plugin_check import check_plugins

# Each worker's log, in its home folder.
LOG = "attnres.log"


@dataclasses.dataclass(frozen=True)
class TpuVm:
    """A TPU VM that exists and has attnres installed on every worker."""

    name: str
    """Its name at Google Cloud."""

    zone: str
    """Its zone."""

    project: str | None = None
    """Its project, by default that of gcloud."""

    executable: str = "attnres"
    """Where attnres is on the workers."""

    dry_run: bool = False
    """Whether only to print the commands."""

    def launch(self, source: str, out: str, assignments: Sequence[str] = ()) -> None:
        """Copies a study to each worker's home folder, and starts the sweep there in the background.

        Args:
            source: The name of a preset or the path of a study file. Its corpus need only exist for the workers.
            out: The study's folder as the workers see it: a `gs://` URL, or an absolute path that they share.
            assignments: Texts of the form `KEY=VALUE`, as `--set` takes them.
        """
        study = load_study(read_document(source, ["studies"]), assignments, need_corpus=False)
        if not out.startswith(("gs://", "/")):
            raise UserError("--out must be a gs:// folder, or an absolute path that all workers share.")
        if not self.dry_run:
            shell.require("gcloud")
        check_plugins(study.cells.values(), StopRequest())

        files = _plugins_of(study)
        source_on_worker = source
        if Path(source).is_file():
            files.insert(0, Path(source).absolute())
            source_on_worker = f"./{Path(source).name}"
        if len({file.parent for file in files}) > 1:
            raise UserError("Plugins are copied beside the study file, so they must stand beside it here.")
        if files:
            self._gcloud("scp", *(str(file) for file in files), f"{self.name}:")
        self._start(["sweep", source_on_worker, f"--out={out}", *shell.set_options(assignments)])

    def _start(self, arguments: Sequence[str]) -> None:
        # A command in the background cannot report that it was not found, so that is checked first.
        is_installed = f"command -v {shlex.quote(self.executable)} >/dev/null"
        complain = "{ echo 'attnres is not installed on this worker; see --executable' >&2; exit 1; }"
        sweep = shlex.join([self.executable, *arguments])
        start = f"{hosts.COORDINATOR}=auto nohup {sweep} >>{LOG} 2>&1 </dev/null &"
        self._gcloud("ssh", self.name, f"--command={is_installed} || {complain}; {start}")

    def _gcloud(self, verb: str, *arguments: str) -> None:
        command = ["gcloud", "compute", "tpus", "tpu-vm", verb, *arguments, "--worker=all", f"--zone={self.zone}"]
        if self.project:
            command.append(f"--project={self.project}")
        shell.run(command, self.dry_run)


def _plugins_of(study: Study) -> list[Path]:
    plugins: set[Path] = set()
    for run in study.cells.values():
        plugins.update(Path(plugin) for plugin in run.config.plugins)
    return sorted(plugins)
