import contextlib
import getpass
import json
import os
import random
import shlex
import shutil
import signal
import socket
import subprocess
import sys

import pandas as pd
import psutil
import pytest
from typer.testing import CliRunner

from attnres_jax.base.errors import UserError
from attnres_jax.records import leases
from attnres_jax.records.metrics import read_metrics
from attnres_jax.records.run import RunRecord
from sweeps.cli import app
from sweeps.folders import run_files
from sweeps.folders.run_claim import LAUNCHED, claim_run
from sweeps.launchers.slurm_script import batch_script
from sweeps.running import protocol
from tests.support.bucket import client_environment
from tests.support.helpers import ATTNRES, ROOT, SAMPLES, free_port, read_json, sweep_here, wait_for
from tests.sweeps.launchers.support import AWKWARD, attnres, recorder, stand_in, study_file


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


@pytest.mark.parametrize(
    ("given", "notice", "cpus"),
    [([], "TERM@180", []), (["--gpus=8", "--signal=TERM@900"], "TERM@900", ["4"]), (["-G8", "-c32"], "TERM@180", [])],
)
def test_the_users_signal_wins_and_gpus_get_cpus(tmp_path, given, notice, cpus):
    options = [f"--sbatch={option}" for option in given]
    shown = attnres("launch", "slurm", "smoke", "--out", tmp_path / "out", "--workers=1", "--dry-run", *options).stdout
    words = shown.splitlines()[0].split()
    assert [word for word in words if word.startswith("--signal=")][-1] == f"--signal={notice}"
    assert [word.partition("=")[2] for word in words if word.startswith("--cpus-per-gpu")] == cpus


def test_a_large_model_gets_longer_to_save(tmp_path):
    options = ["--out", tmp_path / "out", "--set=sizes=[528M]", "--set=variants=[prenorm]", "--dry-run"]
    assert "--signal=TERM@929 " in attnres("launch", "slurm", "paper", *options).stdout  # 75 GB at 100 MB/s.


def jobs_of(tmp_path, study, *options):
    """Returns the options of each job as sbatch reads them, of which the last of a name wins."""
    shown = attnres("launch", "slurm", study, "--out", tmp_path / "out", "--dry-run", *options).stdout
    commands = [shlex.split(line)[1:] for line in shown.splitlines() if line.startswith("sbatch")]
    return [dict(word.partition("=")[::2] for word in words) for words in commands]


def test_the_follow_up_asks_for_no_resources_of_a_training_job_and_passes_all_options_on(tmp_path):
    given = ["--gpus=16", "-c", "32", "--mem=900G", "--exclusive", "-Ch100", "--account=lab", "--partition=gpu"]
    options = [*(f"--sbatch={option}" for option in given), "--nodes=2", "--follow-up-sbatch=--partition=cpu"]
    first, *_, follow_up = jobs_of(tmp_path, "smoke", *options)
    assert (first["--gpus"], first["--mem"], first["--partition"]) == ("16", "900G", "gpu")
    assert (follow_up["--account"], follow_up["--partition"], follow_up["--nodes"]) == ("lab", "cpu", "1")
    assert not {"--gpus", "-c", "32", "--mem", "--exclusive", "-Ch100"} & follow_up.keys()
    script = attnres("launch", "slurm", "smoke", "--out", tmp_path, "--dry-run", *options).stdout.splitlines()[-2]
    assert set(options) <= set(shlex.split(script))


@pytest.mark.parametrize(
    ("given", "asked"),
    [
        ("--gpus=8", ("--gpus", "1")),
        ("-G8", ("--gpus", "1")),
        ("--gpus-per-node=h100:8", ("--gpus-per-node", "h100:1")),
        ("--gres=nvme:1,gpu:a100_80gb:8", ("--gres", "nvme:1,gpu:a100_80gb:1")),
        ("--gres=gpu:8", ("--gres", "gpu:1")),
    ],
)
def test_a_small_run_gets_one_gpu_of_the_eight(tmp_path, given, asked):
    study = study_file(tmp_path, seeds=list(range(8)), jobs="auto")
    first = jobs_of(tmp_path, study, f"--sbatch={given}")[0]
    assert asked in first.items() and first["--mem"] == "9G" and "-G8" not in first


def test_a_job_has_the_gpus_that_plan_gives_it_and_the_memory_for_a_save(tmp_path):
    study = ["paper", "--set=sizes=[194M,528M]"]
    slots = json.loads(attnres("plan", *study, "--devices=8", "--chip=h100", "--json").stdout)["schedule"]["slots"]
    *jobs, _ = jobs_of(tmp_path, *study, "--sbatch=--gpus=8", "--chip=h100")
    assert {(job["--job-name"][:4], int(job["--gpus"])) for job in jobs} == {(s["size"], s["devices"]) for s in slots}
    assert int(jobs[-1]["--mem"].removesuffix("G")) * 2**30 > 2 * 75e9
    with pytest.raises(UserError, match="528M needs"):
        jobs_of(tmp_path, *study, "--sbatch=--gres=gpu:a100-40gb:2")


def test_a_job_that_is_requeued_again_and_again_gives_up(sample_run):
    run = run_files.plan_announced_run(RunRecord.read(sample_run), sample_run)
    (sample_run / "result.json").unlink()
    for _ in range(3):
        leases.cancel(sample_run, claim_run(run, sample_run, since=1).reservation)
    job = subprocess.run([*protocol.COMMAND, "job", sample_run], env={**os.environ, LAUNCHED: "1"}, capture_output=True)
    assert job.returncode == 1 and b"given up after 3 attempts" in job.stderr
    assert read_json(sample_run / "result.json")["status"] == "failed"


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
        "SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\nKillWait=3\n"
        "CommunicationParameters=NoAddrCache\nSchedulerParameters=sched_interval=1,batch_sched_delay=0\n"
        f"NodeName={host} NodeAddr=127.0.0.1 CPUs=3\nPartitionName=all Nodes=ALL Default=YES State=UP\n"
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

    enter = ["nsenter", f"--net=/proc/{daemons.pid}/ns/net"]
    servers = []

    def inside(*command):
        return subprocess.run([*enter, *map(str, command)], env=inside.env, capture_output=True, text=True)

    inside.env = env
    inside.start = lambda *command: servers.append(subprocess.Popen([*enter, *map(str, command)]))
    try:
        wait_for(lambda: (state / "d.pid").exists() and "idle" in inside("sinfo").stdout, daemons, timeout=60)
        yield inside
        # A job's own daemon would outlive the others, waiting to report to them.
        wait_for(lambda: not inside("squeue", "-h").stdout, daemons, timeout=60)
    finally:
        inside("scancel", "--me")
        os.killpg(daemons.pid, 9)
        for process in [daemons, *servers]:
            process.kill()
            process.wait()


@pytest.mark.slow
def test_a_real_slurm_tunes_requeues_and_reports(slurm, tmp_path):
    study = study_file(
        tmp_path, tuning={"protocol": "baseline", "lrs": [1e-4, 0.03, 1e30]}, base={"train": {"steps": 2000}}
    )
    out = tmp_path / "my study"
    submitted = slurm(sys.executable, "-m", "sweeps", "launch", "slurm", study, "--out", out)
    assert submitted.returncode == 0, submitted.stderr

    def runs_under_way():
        # The trial at the huge rate diverges at once, before a signal could reach it.
        started = [run for run in out.glob("runs/*") if read_metrics(run)]
        return [run for run in started if read_json(run / "run.json")["config"]["optimizer"]["lr"] < 1]

    wait_for(runs_under_way, None)
    stopped = runs_under_way()[0]
    slurm("scancel", "--signal=TERM", slurm("squeue", "-h", f"--name={stopped.name}", "--format=%i").stdout.strip())
    wait_for(lambda: (out / "report/index.html").exists(), None, timeout=400)
    assert read_json(stopped / "result.json")["resumed_from_step"] > 0
    assert pd.read_csv(out / "results.csv")[["lr", "status"]].values.tolist() == [[0.03, "finished"]]
    assert len(pd.read_csv(out / "tuning.csv")) == 3 + 4  # The winner lies beside a rate that diverges.


@pytest.mark.slow
def test_a_job_has_its_cpus_and_is_requeued_at_its_time_limit_but_not_after_scancel(slurm, tmp_path):
    # It ignores SIGTERM, as a run does whose save takes longer than it was given.
    slow_saver = 'trap "" TERM; echo "$SRUN_CPUS_PER_TASK" >> "$0-$SLURM_JOB_ID"; sleep 200'
    (tmp_path / "script").write_text(
        batch_script(["bash", "-c", slow_saver, str(tmp_path / "starts")], 1, environment={})
    )

    def starts(job):
        path = tmp_path / f"starts-{job}"
        return path.read_text().split() if path.exists() else []

    options = ["--parsable", "--requeue", "--time=10", f"--output={tmp_path}/log", tmp_path / "script"]
    timed_out, cancelled = (slurm("sbatch", f"--cpus-per-task={cpus}", *options).stdout.strip() for cpus in (2, 1))
    wait_for(lambda: starts(timed_out) and starts(cancelled), None)
    slurm("scancel", cancelled)
    slurm("scontrol", "update", f"JobId={timed_out}", "EndTime=now+2")
    wait_for(lambda: len(starts(timed_out)) == 2, None)
    assert (starts(timed_out), starts(cancelled)) == (["2", "2"], ["1"])
    slurm("scancel", timed_out)


# Every process of the workers loads this. It shortens the leases, and notes who trains and each result that is written.
SITE = """
import os, pathlib
from attnres_jax.records import leases
from attnres_jax.records.run import Result
from sweeps.process.stop_request import StopRequest

leases.LEASE_SECONDS = 12
HERE = pathlib.Path(__file__).parent

def at_step(stop, step, at_step=StopRequest.at_step):
    training = HERE / f"training.{os.environ['SLURM_JOB_ID']}"
    if step == 110:
        training.touch()
    if step == 300:
        training.unlink(missing_ok=True)
    return at_step(stop, step)

def write(result, folder, write=Result.write):
    write(result, folder)
    if result.is_done:
        with (HERE / "results").open("a") as file:
            print(result.identity, result.status, result.val_loss, file=file)

StopRequest.at_step = at_step
Result.write = write
"""


@pytest.mark.slow
def test_three_workers_that_are_killed_and_frozen_finish_every_run_once_on_its_loss(slurm, tmp_path, monkeypatch):
    """This is on a bucket. The soak and test_three_sweeps.py hold the same leases to that on a disk."""
    monkeypatch.chdir(tmp_path)
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(SITE)
    (site / "results").touch()
    slurm.env["PYTHONPATH"] = f"{site}:{ROOT}"
    out = "gs://study/out"
    slurm.env |= client_environment(port=9000)
    slurm.start(sys.executable, "-I", ROOT / "tests/support/bucket.py", 9000)
    base = {"train": {"steps": 600}, "checkpoint": {"minutes": 0.01}, "logging": {"every": 100}}
    study = study_file(tmp_path, tuning={"protocol": "baseline", "lrs": [1e-4, 0.03, 1e30]}, seeds=[0, 1, 2], base=base)
    submitted = slurm(*ATTNRES, "launch", "slurm", study, "--out", out, "--workers=3")
    assert submitted.returncode == 0, submitted.stderr

    def results():
        return [line.split() for line in (site / "results").read_text().splitlines()]

    def training():
        """Returns the jobs that are in the midst of a run."""
        return {path.suffix[1:] for path in site.glob("training.*")}

    def strike(number, spared=None):
        wait_for(lambda: training() - {spared}, None)
        job = chooser.choice(sorted(training() - {spared}))
        signal_job(job, slurm.env["SLURM_CONF"], number)
        (site / f"training.{job}").unlink(missing_ok=True)
        return job

    chooser = random.Random(0)
    frozen = strike(signal.SIGSTOP)
    for done in (1, 3):
        wait_for(lambda done=done: len(results()) >= done, None)
        slurm("scontrol", "requeue", strike(signal.SIGKILL, spared=frozen))  # As Slurm does after a preemption.
    wait_for(lambda: len(results()) >= 10, None, timeout=600)
    signal_job(frozen, slurm.env["SLURM_CONF"], signal.SIGCONT)
    wait_for(lambda: not slurm("squeue", "-h").stdout, None, timeout=600)

    logs = {log.stem.removeprefix("slurm-"): log.read_text() for log in tmp_path.rglob("slurm-*.log")}
    assert slurm("squeue", "-h", "--states=all", "--format=%T").stdout.split() == ["COMPLETED"] * 3, logs
    # On waking, its libraries may log that the files of its last save have gone.
    assert "lost its lease" in logs.pop(frozen)
    assert not any("Traceback" in log for log in logs.values()) and "Report" in "".join(logs.values()), logs
    sweep_here(study, tmp_path / "undisturbed")
    undisturbed = [read_json(path) for path in tmp_path.glob("undisturbed/runs/*/result.json")]
    assert sorted(results()) == sorted([one["identity"], one["status"], str(one["val_loss"])] for one in undisturbed)


def signal_job(job, configuration, number):
    """Reaches all of a job's processes at once, as the loss of its node would."""
    for process in psutil.process_iter(["environ"]):
        variables = process.info["environ"] or {}
        if (variables.get("SLURM_JOB_ID"), variables.get("SLURM_CONF")) == (job, configuration):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
