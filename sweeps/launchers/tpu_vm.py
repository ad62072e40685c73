"""Sweeping a study on a Cloud TPU VM, by starting the same sweep on each of its hosts through gcloud."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.parallel import hosts
from sweeps.launchers import scheduler
from sweeps.launchers.preflight import Fleet, check_and_price
from sweeps.launchers.scheduler import Shipment, prepare_shipment
from sweeps.placement.target import parse_slice

# Each host's log and lock, in its home folder.
LOG = "attnres.log"
_LOCK = "attnres.lock"
# The study's files wait here, so that they replace none that a running sweep reads.
_INBOX = ".attnres-inbox"
# How long a launch watches the sweep, to report one that dies at once.
SECONDS_TO_WATCH = 30

# gcloud runs this again after a broken connection, and a second process of one rank would abort the whole group. So
# the sweep inherits a lock, whose file says what it is running. The lock need only hold within this host, since
# leases guard the study's folder. A file in the way stays as NAME.~N~.
_SCRIPT = """\
PATH="$PATH:$0"
command -v {executable} >/dev/null || {{ echo 'attnres is not installed on this host; see --executable' >&2; exit 1; }}
exec 9>>{lock}
if ! flock -n 9; then
  [ "$(cat {lock})" = {arguments_as_text} ] && {{ echo 'This sweep is already running here.'; exit 0; }}
  echo "Another sweep is running here: $(cat {lock})" >&2
  exit 1
fi
printf %s {arguments_as_text} >{lock}
for file in {files}; do
  cmp -s "{inbox}/$file" "./$file" || cp --backup=numbered "{inbox}/$file" "./$file" || exit 1
done
"""
_IN_FOREGROUND = "exec env {environment} {executable} {arguments}\n"
_IN_BACKGROUND = """\
nohup env {environment} {executable} {arguments} >>{log} 2>&1 </dev/null &
sweep=$!
for _ in $(seq {tenths}); do kill -0 $sweep 2>/dev/null || break; sleep 0.1; done
kill -0 $sweep 2>/dev/null || wait $sweep || {{ tail -n 20 {log} >&2; exit 1; }}
"""


@dataclasses.dataclass(frozen=True)
class TpuVm:
    """A TPU VM that exists and has attnres installed on every host."""

    name: str
    """Its name at Google Cloud."""

    zone: str
    """Its zone."""

    project: str | None = None
    """Its project, by default that of gcloud."""

    executable: str = "attnres"
    """Where attnres is on the hosts. It may start with `~/`."""

    dry_run: bool = False
    """Whether only to print the commands."""

    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Further variables for the sweep."""

    internal_ip: bool = False
    """Whether to connect to the hosts' internal addresses."""

    tunnel_through_iap: bool = False
    """Whether to connect through Identity-Aware Proxy."""

    doctor: bool = False
    """Whether to run the doctor and wait for it, in place of the sweep."""

    force: bool = False
    """Whether to launch sizes that may not fit."""

    def launch(self, source: str, out: str, assignments: Sequence[str] = ()) -> None:
        """Copies a study to each host's home folder, and starts the sweep there unless it is running already.

        The arguments are those of `prepare_shipment`.
        """
        shipment = prepare_shipment(source, out, assignments, self.dry_run, self.doctor)
        if not self.dry_run:
            scheduler.require("gcloud")
        fleet = self._fleet()
        check_and_price(shipment.study, shipment.bucket_folder, fleet, self.force)
        if fleet is not None and not fleet.is_group:
            shipment.environment[hosts.PROCESSES] = "1"
        if shipment.files:
            self._gcloud("ssh", self.name, f"--command=mkdir -p {_INBOX}")
            self._gcloud("scp", *(str(file) for file in shipment.files), f"{self.name}:{_INBOX}/")
        # ssh starts no login shell, whose PATH is the one that has what the user installed. It gets both.
        self._gcloud("ssh", self.name, f'--command=bash -lc {shlex.quote(self._script(shipment))} "$PATH"')

    def _fleet(self) -> Fleet | None:
        if self.dry_run:
            warn("A dry run does not ask which chips the VM has, so it cannot tell whether the runs fit.")
            return None
        command = ["gcloud", "compute", "tpus", "tpu-vm", "describe", self.name, "--format=value(acceleratorType)"]
        kind = scheduler.run([*command, *self._place()], dry_run=False, script="").strip()
        try:
            tpu = parse_slice(kind)
        except UserError:
            warn(f"The slice '{kind}' is not one that we know, so nothing tells whether the runs fit.")
            return None
        return Fleet(tpu.generation, tpu.devices, is_group=tpu.chips > tpu.chips_per_host)

    def _script(self, shipment: Shipment) -> str:
        arguments = shipment.arguments
        executable = shlex.quote(self.executable)
        if self.executable.startswith("~/"):
            executable = "~/" + shlex.quote(self.executable.removeprefix("~/"))
        environment = {hosts.COORDINATOR: "auto", **shipment.environment, **self.environment}
        return (_SCRIPT + (_IN_FOREGROUND if self.doctor else _IN_BACKGROUND)).format(
            executable=executable,
            arguments=shlex.join(arguments),
            arguments_as_text=shlex.quote(shlex.join(arguments)),
            environment=shlex.join(f"{key}={value}" for key, value in environment.items()),
            files=shlex.join(file.name for file in shipment.files),
            inbox=_INBOX,
            lock=_LOCK,
            log=LOG,
            tenths=round(10 * SECONDS_TO_WATCH),
        )

    def _gcloud(self, verb: str, *arguments: str) -> None:
        track = ["alpha"] if self.tunnel_through_iap else []  # Only that release track has the tunnel.
        command = ["gcloud", *track, "compute", "tpus", "tpu-vm", verb, *arguments]
        command += ["--worker=all", *self._place()]
        if self.internal_ip:
            command.append("--internal-ip")
        if self.tunnel_through_iap:
            command.append("--tunnel-through-iap")
        scheduler.run(command, self.dry_run)

    def _place(self) -> list[str]:
        return [f"--zone={self.zone}", *([f"--project={self.project}"] if self.project else [])]
