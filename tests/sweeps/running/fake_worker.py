"""A worker that speaks the driver's protocol and trains nothing. It starts in milliseconds, as it imports no JAX.

The JSON in FAKE_WORKER gives its `log`, the `survey` that it answers with, and `acts`: what to do for a run, by a
pattern of "SIZE VARIANT SEED LR". The acts are the functions below whose names start with `act_`.
"""

import contextlib
import fcntl
import fnmatch
import json
import math
import os
import pathlib
import signal
import sys
import time

PLAN = json.loads(os.environ["FAKE_WORKER"])
LOG = pathlib.Path(PLAN["log"])
SECONDS_TO_GIVE_UP = 60


def log(event, name, **details):
    with LOG.open("a") as file:
        file.write(json.dumps({"event": event, "name": name, "pid": os.getpid(), **details}) + "\n")


def reply(**fields):
    os.write(int(sys.argv[2]), json.dumps(fields).encode() + b"\n")


def act_await(folder, pattern):
    """Goes on only once a run that matches has started."""
    deadline = time.monotonic() + SECONDS_TO_GIVE_UP
    while not any(fnmatch.fnmatch(json.loads(line)["name"], pattern) for line in LOG.read_text().splitlines()):
        assert time.monotonic() < deadline, f"{pattern} never started"
        time.sleep(0.005)


def act_exit(folder, status):
    print("last words", file=sys.stderr)
    sys.exit(int(status))


def act_diverge(folder):
    return {"status": "diverged", "val_loss": None}


def act_progress(folder, steps):
    """Saves one more step and dies, until it has so many."""
    step = len(list(folder.glob("checkpoints/*"))) + 1
    (folder / f"checkpoints/{step}").mkdir(parents=True)
    (folder / f"checkpoints/{step}/commit_success.txt").touch()
    if step < int(steps):
        act_die(folder)


def act_die(folder):
    os.kill(os.getpid(), signal.SIGKILL)


def act_hang(folder):
    """It spins, as a collective does, and keeps its lease fresh."""
    log("waits", "")
    deadline = time.monotonic() + SECONDS_TO_GIVE_UP
    while time.monotonic() < deadline:
        with (folder / ".fake-lease").open("a") as lock:
            lock.write(".")
        time.sleep(0.01)


def act_freeze_once(folder):
    if not (folder / ".frozen").exists():
        (folder / ".frozen").touch()
        os.kill(os.getpid(), signal.SIGSTOP)


def act_validate(folder, seconds):
    """It takes no step, and renews a heartbeat that keeps its size."""
    deadline = time.monotonic() + float(seconds)
    while time.monotonic() < deadline:
        (folder / ".beat").write_text(f'{{"format": 1, "step": 1, "time": {time.time():.3f}}}')
        (folder / ".beat").replace(folder / "heartbeat.json")
        time.sleep(0.01)


def act_outlive(folder, pattern):
    """Goes on only once the worker of a run that matches has exited."""
    act_await(folder, pattern)
    (pid,) = {
        one["pid"] for one in map(json.loads, LOG.read_text().splitlines()) if fnmatch.fnmatch(one["name"], pattern)
    }
    deadline = time.monotonic() + SECONDS_TO_GIVE_UP
    with contextlib.suppress(ProcessLookupError):
        while True:
            os.kill(pid, 0)
            assert time.monotonic() < deadline, f"the worker of {pattern} never exited"
            time.sleep(0.005)


def act_save(folder, seconds, status=143):
    """Trains until it is asked to stop, and then writes for so many seconds."""
    log("waits", "")
    sys.stdin.read()
    deadline = time.monotonic() + float(seconds)
    (folder / "checkpoints").mkdir(exist_ok=True)
    while time.monotonic() < deadline:
        with (folder / "checkpoints/data").open("a") as file:
            file.write("weights")
        time.sleep(0.01)
    log("saved", folder.name)
    sys.exit(int(status))


def survey():
    """As JAX's own tests say of a v5e, four of a host's eight chips do not form a grid of 2 x 2."""
    chips = os.environ.get("TPU_VISIBLE_CHIPS")
    if chips is None:
        return PLAN["survey"]
    if os.environ["TPU_CHIPS_PER_HOST_BOUNDS"] == "2,2,1":
        sys.exit("error: the chips do not match the bounds")
    return PLAN["survey"] | {"devices": len(chips.split(","))}


def train(order):
    folder = pathlib.Path(order["folder"])
    record = json.loads((folder / "run.json").read_text())
    name = f"{record['size']} {record['variant']} {record['seed']} {record['lr']:g}"
    with (folder / ".fake-lease").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit(75)
        result = folder / "result.json"
        if result.exists() and json.loads(result.read_text())["status"] != "failed":
            return {"result": json.loads(result.read_text()), "was_already_done": True}
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        log(
            "start",
            name,
            cores=cores,
            gpus=os.environ.get("CUDA_VISIBLE_DEVICES", os.environ.get("TPU_VISIBLE_CHIPS")),
            order=order,
        )
        result.unlink(missing_ok=True)
        reply(step=1, text="step 1")
        ending = {"status": "finished", "val_loss": 2 + math.log(record["lr"] / 0.02) ** 2}
        for pattern, act in PLAN["acts"].items():
            if fnmatch.fnmatch(name, pattern):
                verb, *arguments = act.split(":")
                ending |= globals()[f"act_{verb}"](folder, *arguments) or {}

        del record["checksum"]
        record |= ending
        record |= {"resumed_from_step": 0, "mesh": {}, "seconds": 1, "versions": {}, "ended": "2020-01-01"}
        (folder / "partial").write_text(json.dumps(record))
        (folder / "partial").replace(result)
        log("end", name)
        return {"result": record, "was_already_done": False}


if __name__ == "__main__":
    for line in sys.stdin:
        order = json.loads(line)
        if order["kind"] == "survey":
            reply(answer={"is_leader": True, **survey()})
            sys.exit()
        reply(answer=train(order), is_ready=True)
    sys.exit(143)
