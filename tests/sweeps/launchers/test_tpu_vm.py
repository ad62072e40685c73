"""The stand-in for gcloud's ssh runs its command as the real one does: in the home folder, and in no login shell."""

import os
import signal
import subprocess

import pytest

from attnres_jax.base.errors import UserError
from sweeps.launchers import tpu_vm
from tests.support.helpers import wait_for
from tests.sweeps.launchers.support import AWKWARD, attnres, recorder, stand_in, study_file


@pytest.fixture
def launch(tmp_path, storage):
    env, gcloud_calls = recorder(tmp_path / "gcloud")
    with (tmp_path / "gcloud").open("a") as script:
        script.write('if "describe" in sys.argv: print(os.environ.get("SLICE", "v5litepod-16"))')

    def launch(*options, study="smoke"):
        attnres("launch", "tpu", study, "--name=pod", "--zone=z", "--out=gs://study/out", *options, env=env)
        (command,) = (word.removeprefix("--command=") for word in gcloud_calls()[-1][2:] if "--command=" in word)
        on_host = {"PATH": os.defpath, "HOME": str(tmp_path)}
        return subprocess.run(["bash", "-c", command], cwd=tmp_path, env=on_host, capture_output=True, text=True)

    launch.gcloud_calls = lambda: [call[2:] for call in gcloud_calls()]
    launch.env = env
    return launch


def test_awkward_arguments_reach_the_hosts_unchanged(tmp_path, launch):
    _, host_calls = recorder(tmp_path / "on host")
    study, setting = study_file(tmp_path), f'description="{AWKWARD}"'
    options = [f"--out=gs://study/{AWKWARD}", "--set", setting, "--executable=~/on host"]
    dry = attnres("launch", "tpu", study, "--name=pod", "--zone=z", *options, "--dry-run", env=launch.env)
    assert dry.stdout.count("gcloud compute tpus tpu-vm") == 3 and launch.gcloud_calls() == []

    (tmp_path / ".attnres-inbox").mkdir()
    (tmp_path / ".attnres-inbox/study.yaml").write_text("as scp brings it")
    on_host = study.read_text()
    assert launch(*options, "--env", f"ATTNRES_PROCESS_ID={AWKWARD}", study=study).returncode == 0
    assert (study.read_text(), (tmp_path / "study.yaml.~1~").read_text()) == ("as scp brings it", on_host)
    *_, copy, ssh = (call[3:] for call in launch.gcloud_calls())
    assert copy == ["scp", str(study), "pod:.attnres-inbox/", "--worker=all", "--zone=z"]
    assert ssh[:2] + ssh[3:] == ["ssh", "pod", "--worker=all", "--zone=z"]
    assert host_calls() == [
        ["auto", AWKWARD, "sweep", "./study.yaml", f"--out=gs://study/{AWKWARD}", f"--set={setting}"]
    ]
    assert not (tmp_path / "pwned").exists()


def test_attnres_is_found_where_a_login_shell_would_find_it(tmp_path, launch):
    assert "is not installed" in launch("--executable=ours").stderr
    (tmp_path / "bin").mkdir()
    stand_in(tmp_path / "bin/ours", "#!/bin/sh")
    (tmp_path / ".profile").write_text('PATH="$HOME/bin:$PATH"')
    assert launch("--executable=ours", "--internal-ip", "--tunnel-through-iap").returncode == 0
    call = launch.gcloud_calls()[-1]
    assert [call[0], *call[-2:]] == ["alpha", "--internal-ip", "--tunnel-through-iap"]


def test_a_sweep_that_dies_at_once_is_not_reported_as_started(tmp_path, launch):
    stand_in(tmp_path / "ours", "#!/bin/sh\necho 'error: no such corpus' >&2; exit 2")
    done = launch("--executable=~/ours")
    assert done.returncode == 1 and "no such corpus" in done.stderr


def test_a_second_launch_leaves_the_running_sweep_alone(tmp_path, launch, monkeypatch):
    monkeypatch.setattr(tpu_vm, "SECONDS_TO_WATCH", 0.1)
    stand_in(tmp_path / "ours", "#!/bin/sh\necho $$ >> started; exec sleep 60")
    assert launch("--executable=~/ours").returncode == 0
    wait_for(lambda: (tmp_path / "started").exists(), None)
    again = launch("--executable=~/ours")
    another = launch("--executable=~/ours", "--set=seeds=[1]")
    (process,) = (tmp_path / "started").read_text().split()
    os.kill(int(process), signal.SIGKILL)
    assert (again.returncode, another.returncode) == (0, 1)
    assert "already running" in again.stdout and "Another sweep is running" in another.stderr


def test_the_doctor_runs_to_its_end_and_its_failure_is_the_launchs(tmp_path, launch):
    launch.env["SLICE"] = "v6e-8"
    stand_in(tmp_path / "ours", '#!/bin/sh\necho "$ATTNRES_PROCESSES $*"; exit 1')
    done = launch("--executable=~/ours", "--doctor")
    assert (done.returncode, done.stdout) == (1, "1 doctor --study=smoke --out=gs://study/out\n")


def test_a_size_that_the_vms_chips_may_not_hold_is_refused(launch):
    with pytest.raises(UserError, match="16 x v5e"):
        launch("--set=sizes=[528M]", "--set=variants=[prenorm]", study="paper")
    assert [call[3] for call in launch.gcloud_calls()] == ["describe"]
