"""Cloud TPU VMs: the same sweep on every worker, through gcloud."""

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path

from attnres_jax.parallel import hosts
from sweeps.launchers import shell

LOG = "attnres.log"


@dataclasses.dataclass(frozen=True)
class TpuVm:
    name: str
    zone: str
    project: str | None
    executable: str
    dry_run: bool

    def start(self, study: str, files: Sequence[Path], arguments: Sequence[str]) -> None:
        """Copies `files` to each worker's home folder, and starts the sweep there in the background."""
        if files:
            self._gcloud("scp", *map(str, files), f"{self.name}:")
        sweep = shlex.join([self.executable, "sweep", study, *arguments])
        found = f"command -v {shlex.quote(self.executable)} >/dev/null"
        missing = "{ echo 'attnres is not installed on this worker; see --executable' >&2; exit 1; }"
        start = f"{hosts.COORDINATOR}=auto nohup {sweep} >>{LOG} 2>&1 </dev/null &"
        self._gcloud("ssh", self.name, f"--command={found} || {missing}; {start}")

    def _gcloud(self, verb: str, *arguments: str) -> None:
        place = [f"--zone={self.zone}", *([f"--project={self.project}"] if self.project else [])]
        shell.run(["gcloud", "compute", "tpus", "tpu-vm", verb, *arguments, "--worker=all", *place], self.dry_run)
