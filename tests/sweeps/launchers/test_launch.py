import getpass
import json
import os
import shutil
import socket
import subprocess
import sys

import pandas as pd
import pytest
from typer.testing import CliRunner

from attnres_jax.records.metrics import read_metrics
from attnres_jax.records.run import RunRecord
from sweeps.cli import app
from sweeps.folders import run_files
from tests.support.helpers import MICRO, SAMPLES, free_port, read_json, wait_for, write_yaml

AWKWARD = "it's a $(touch pwned) `name`; 100%"
RECORDER = """#!{python}
import json, os, sys
with open({log!r}, "a") as log:
    group = [os.environ.get("ATTNRES_" + name) for name in ("COORDINATOR", "PROCESS_ID")]
    print(json.dumps(group + sys.argv[1:]), file=log)
"""


def stand_in(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return {**os.environ, "PATH": f"{path.parent}:{os.environ['PATH']}"}


def recorder(path):
    log = path.with_suffix(".log")
    log.touch()
    env = stand_in(path, RECORDER.format(python=sys.executable, log=str(log)))
    return env, lambda: [json.loads(line) for line in log.read_text().splitlines()]


def attnres(*arguments, env=None):
    done = CliRunner().invoke(app, [str(argument) for argument in arguments], env=env, catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return done


def study_file(tmp_path, **settings):
    return write_yaml(tmp_path / "study.yaml", {"base": MICRO, "sizes": ["a"], "variants": ["prenorm"]}, settings)


def test_the_tpu_launcher_gets_awkward_arguments_to_the_workers_unchanged(tmp_path):
    env, gcloud_calls = recorder(tmp_path / "gcloud")
    _, worker_calls = recorder(tmp_path / "on-worker")
    study, setting = study_file(tmp_path), f'description="{AWKWARD}"'
    command = [
        "launch",
        "tpu",
        study,
        "--name=pod",
        "--zone=z",
        f"--out=gs://b/{AWKWARD}",
        "--set",
        setting,
        "--executable=on-worker",
    ]
    assert attnres(*command, "--dry-run", env=env).stdout.count("gcloud compute tpus tpu-vm") == 2
    assert gcloud_calls() == []
    attnres(*command, env=env)
    copy, ssh = (call[5:] for call in gcloud_calls())
    assert copy == ["scp", str(study), "pod:", "--worker=all", "--zone=z"]
    assert ssh[:2] + ssh[3:] == ["ssh", "pod", "--worker=all", "--zone=z"]
    subprocess.run(["bash", "-c", ssh[2].removeprefix("--command=") + " wait"], cwd=tmp_path, env=env, check=True)
    assert worker_calls() == [["auto", None, "sweep", "./study.yaml", f"--out=gs://b/{AWKWARD}", f"--set={setting}"]]
    assert not (tmp_path / "pwned").exists()


def test_a_slurm_dry_run_changes_nothing_and_its_script_starts_each_node(tmp_path):
    out = tmp_path / AWKWARD
    shown = attnres(
        "launch",
        "slurm",
        study_file(tmp_path, seeds=[0, 1]),
        "--out",
        out,
        "--nodes=2",
        "--sbatch=--time=5",
        "--dry-run",
    ).stdout
    assert not out.exists()
    assert shown.count("sbatch --parsable") == 3 and shown.count("--requeue") == 2 and "afterany:JOB1:JOB2" in shown

    _, calls = recorder(tmp_path / "python")
    stand_in(tmp_path / "scontrol", "#!/bin/sh\nprintf 'node1\\nnode2\\n'")
    env = stand_in(tmp_path / "srun", '#!/bin/sh\nSLURM_PROCID=0 "$@" && SLURM_PROCID=1 "$@"')
    script = shown.split("END_OF_SCRIPT")[1].removeprefix("'\n").replace(sys.executable, str(tmp_path / "python"))
    subprocess.run(["bash", "-c", script], cwd=tmp_path, env={**env, "SLURM_JOB_ID": "7"}, check=True)
    assert [call[:2] for call in calls()] == [["node1:20007", "0"], ["node1:20007", "1"]]
    assert os.path.dirname(calls()[0][-1]) == str(out / "runs")
    assert not (tmp_path / "pwned").exists()


def test_a_follow_up_submits_no_run_that_has_had_its_job_and_reports_the_failure(sample_run, tmp_path):
    env, sbatch_calls = recorder(tmp_path / "sbatch")
    run = run_files.plan_announced_run(RunRecord.read(sample_run), sample_run)
    run_files.write_failure(run, sample_run, "out of luck")
    command = ["launch", "slurm", str(SAMPLES / "study.yaml"), f"--out={sample_run.parent.parent}"]
    command += ["--set=sizes=[long]", "--set=variants=[block]"]  # With no finished run there is no report to draw.

    follow_up = CliRunner().invoke(app, [*command, "--follow-up"], env=env, catch_exceptions=False)
    assert follow_up.exit_code == 1 and "not every reported run finished: 1 failed" in follow_up.stderr
    assert sbatch_calls() == []
    attnres(*command, env=env)
    assert [call[3] for call in sbatch_calls()] == [f"--job-name={sample_run.name}", "--job-name=attnres-follow-up"]


@pytest.fixture
def slurm(tmp_path):
    """A one-node Slurm of its own, in a network namespace that has nothing but loopback."""
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "unshare", "nsenter", "ip"))):
        pytest.skip("needs root, Slurm and iproute2")
    (state := tmp_path / "slurm").mkdir()
    host, user = socket.gethostname().partition(".")[0], getpass.getuser()
    (state / "key").write_bytes(os.urandom(64))
    (state / "slurm.conf").write_text(
        f"ClusterName=test\nSlurmctldHost={host}(127.0.0.1)\nSlurmUser={user}\nSlurmctldPort={free_port()}\n"
        f"AuthInfo=socket={state}/munge,cred_expire=5\nStateSaveLocation={state}\nSlurmdSpoolDir={state}\n"
        f"SlurmctldPidFile={state}/ctld.pid\nSlurmdPidFile={state}/d.pid\nMpiDefault=none\nMailProg=/bin/true\n"
        "ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nSlurmdParameters=config_overrides\n"
        "CommunicationParameters=NoAddrCache\nSchedulerParameters=sched_interval=1,batch_sched_delay=0\n"
        f"NodeName={host} NodeAddr=127.0.0.1 CPUs=1\nPartitionName=all Nodes=ALL Default=YES State=UP\n"
    )
    env = {**os.environ, "SLURM_CONF": str(state / "slurm.conf")}
    munge = " ".join(
        f"--{name}={state}/{file}"
        for name, file in (("socket", "munge"), ("key-file", "key"), ("pid-file", "m.pid"), ("seed-file", "seed"))
    )
    # The resolver returns no address unless the machine has one besides 127.0.0.1.
    script = "ip link set lo up; ip addr add 127.0.0.2/8 dev lo; "
    script += f"munged -F -f {munge} & sleep 1; slurmctld -D & slurmd -D & wait"
    with (state / "log").open("w") as log:
        daemons = subprocess.Popen(
            ["unshare", "--net", "bash", "-c", script], env=env, stdout=log, stderr=log, start_new_session=True
        )

    def inside(*command):
        return subprocess.run(
            ["nsenter", f"--net=/proc/{daemons.pid}/ns/net", *map(str, command)],
            env=env,
            capture_output=True,
            text=True,
        )

    try:
        wait_for(lambda: (state / "d.pid").exists() and "idle" in inside("sinfo").stdout, daemons, timeout=60)
        yield inside
        # A job's own daemon would outlive the others, waiting to report to them.
        wait_for(lambda: not inside("squeue", "-h").stdout, daemons, timeout=60)
    finally:
        inside("scancel", "--me")
        os.killpg(daemons.pid, 9)
        daemons.wait()


@pytest.mark.slow
def test_a_real_slurm_tunes_requeues_and_reports(slurm, tmp_path):
    study = study_file(
        tmp_path, tuning={"protocol": "baseline", "lrs": [1e-4, 0.03, 1e30]}, base={"train": {"steps": 2000}}
    )
    out = tmp_path / "my study"
    submitted = slurm(sys.executable, "-m", "sweeps", "launch", "slurm", study, "--out", out)
    assert submitted.returncode == 0, submitted.stderr
    wait_for(lambda: any(read_metrics(run) for run in out.glob("runs/*")), None)
    (stopped,) = (run for run in out.glob("runs/*") if read_metrics(run))
    slurm("scancel", "--signal=TERM", slurm("squeue", "-h", "--states=R", "--format=%i").stdout.strip())
    wait_for(lambda: (out / "report/index.html").exists(), None, timeout=400)
    assert read_json(stopped / "result.json")["resumed_from_step"] > 0
    assert pd.read_csv(out / "results.csv")[["lr", "status"]].values.tolist() == [[0.03, "finished"]]
    assert len(pd.read_csv(out / "tuning.csv")) == 3
