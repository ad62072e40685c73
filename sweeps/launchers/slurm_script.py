"""The script of a Slurm job that trains: it starts a process on each node, and requeues the job when that stops."""

import shlex
import signal
from collections.abc import Mapping, Sequence

from attnres_jax.parallel import hosts
from sweeps.process.stop_request import exit_status_for
from sweeps.running import protocol

_SCRIPT = """\
#!/bin/bash
# From Slurm 22.05 to 23.02, srun does not inherit this.
if [ -n "$SLURM_CPUS_PER_TASK" ]; then export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"; fi
{exports}{group}# If saving takes until the time limit, this shell is ended too. scancel sends the same signal.
on_end() {{
  if [ "$(squeue -h -j "$SLURM_JOB_ID" -o %r)" = TimeLimit ]; then scontrol requeue "$SLURM_JOB_ID"; fi
  wait
  exit {stopped}
}}
trap on_end TERM
srun {command} &
wait $!
status=$?
case $status in {requeued}) scontrol requeue "$SLURM_JOB_ID";; esac
exit $status
"""
_GROUP = f"""\
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export {hosts.COORDINATOR}="$first_node:$((20000 + SLURM_JOB_ID % 10000))"
export {hosts.PROCESSES}={{nodes}}
"""


def batch_script(command: Sequence[str], nodes: int, environment: Mapping[str, str], is_sweep: bool = False) -> str:
    """Returns a script that runs `command` once on each node, as one group of hosts."""
    group = ""
    if nodes > 1:
        group = _GROUP.format(nodes=nodes)
        # SLURM_PROCID exists only inside each task, so a shell there has to read it.
        command = ["bash", "-c", f'{hosts.PROCESS_ID}=$SLURM_PROCID exec "$@"', "bash", *command]
    stopped = exit_status_for(signal.SIGTERM)
    # A sweep that was frozen for so long that it lost its lease may be the last one left.
    requeued = f"{stopped}|{protocol.BUSY if is_sweep else protocol.HUNG}"
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in environment.items())
    return _SCRIPT.format(exports=exports, group=group, command=shlex.join(command), stopped=stopped, requeued=requeued)
