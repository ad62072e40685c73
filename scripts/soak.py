"""Kills tuned sweeps at random moments, damages their files, and checks that none ends on a wrong number.

    python scripts/soak.py --kills 100 --damages 20 --seed 0

Every sweep has two jobs. It must end on exactly the losses of an undisturbed sweep or, after damage, stop with a
message that names the file. The seed fixes the random choices, but not what a process is doing when it is killed.
"""

import argparse
import collections
import contextlib
import csv
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ATTNRES = (sys.executable, "-P", "-m", "sweeps")
STUDY = """\
name: soak
jobs: 2
base:
  model: {blocks: 1, width: 8, heads: 1}
  data: {corpus: store, context: 16, eval_tokens: 512}
  train: {batch: 4}
  checkpoint: {every: 100, keep: 2}
sizes:
  small: {train: {steps: 400}}
variants: [prenorm, block]
seeds: [0, 1]
tuning: {protocol: equal, lrs: [0.003, 0.01, 0.03], max_extensions: 1}
"""
VICTIMS = ("everything", "the driver", "a worker")
DAMAGES = ("truncation", "flipped bit", "deletion")
# UNFINISHED stands for the folder of a run that was killed, and NEWEST for the step of its last checkpoint.
TARGETS = (
    "out/study.json",
    "out/runs/*/run.json",
    "out/runs/*/result.json",
    "out/runs/*/metrics.jsonl",
    "out/runs/UNFINISHED/*.json*",
    "out/runs/UNFINISHED/checkpoints/NEWEST/weights/**/d/*",
    "out/runs/UNFINISHED/checkpoints/NEWEST/optimizer/**/d/*",
    "out/runs/UNFINISHED/checkpoints/NEWEST/progress/*",
    "out/runs/UNFINISHED/checkpoints/NEWEST/**/*",
    "store/*",
)
RIGHT = "ended on the undisturbed losses"
NAMED = "stopped and named the file"
LONGEST_SWEEP_SECONDS = 900

type Losses = dict[str, tuple[str, str]]


class SoakError(Exception):
    """A sweep ended on a wrong number, or stopped without naming the cause."""


class Soak:
    """One study, its undisturbed losses, and a count of all that was done to it."""

    def __init__(self, scratch: Path, seed: int, longest_wait: float | None) -> None:
        self.scratch = scratch
        self.random = random.Random(seed)
        self.counts: collections.Counter[str] = collections.Counter()
        self.template = make_template(scratch / "template")

        reference = self._copy(self.template, "reference")
        start = time.monotonic()
        if start_sweep(reference).wait(LONGEST_SWEEP_SECONDS) != 0:
            raise SoakError(f"The undisturbed sweep failed:\n{read_log(reference)}")
        self.longest_wait = longest_wait or (time.monotonic() - start) / 2
        self.undisturbed_losses = read_losses(reference)

    def kill_sweeps(self, kills: int) -> None:
        """Starts sweep after sweep, and kills each again and again until it ends or `kills` have been sent."""
        while kills > 0:
            folder = self._copy(self.template, "killed")
            while True:
                sweep = start_sweep(folder)
                sent = self._kill_at_random(sweep, kills)
                kills -= sent
                if sweep.wait(LONGEST_SWEEP_SECONDS) == 0:
                    break
                if sent == 0:
                    raise SoakError(f"A sweep failed without being killed:\n{read_log(folder)}")
            self._check_losses(folder, "kills")
            self.counts[f"killed sweeps that {RIGHT}"] += 1

    def damage_sweeps(self, damages: int) -> None:
        """Damages one file in each of that many copies of a half-done sweep, and sweeps each copy to its end."""
        if damages == 0:
            return
        half_done = self._copy(self.template, "half-done")
        unfinished = interrupt_a_reported_run(half_done)
        cases = [(target, damage) for target in TARGETS for damage in DAMAGES]
        self.random.shuffle(cases)
        for number in range(damages):
            target, damage = cases[number % len(cases)]
            folder = self._copy(half_done, "damaged")
            path = self.random.choice(find_files(folder, target, unfinished))
            self._damage(path, damage)
            what = f"{damage} of {path.relative_to(folder)}"
            outcome = self._sweep_after_damage(folder, path, what)
            self.counts[f"damaged sweeps that {outcome}"] += 1
            print(f"{what}: {outcome}", flush=True)

    def _kill_at_random(self, sweep: subprocess.Popen[bytes], most: int) -> int:
        """Kills processes of a running sweep until its driver has ended, and returns how many kills that took."""
        sent = 0
        while sent < most:
            with contextlib.suppress(subprocess.TimeoutExpired):
                sweep.wait(self.random.uniform(0, self.longest_wait))
            if sweep.poll() is not None:
                break
            victim = self.random.choice(VICTIMS)
            if self._kill(sweep, victim):
                self.counts[f"kills of {victim}"] += 1
                sent += 1
        return sent

    def _kill(self, sweep: subprocess.Popen[bytes], victim: str) -> bool:
        """Tells whether there was such a victim. The workers of a killed driver live on, and meet the next sweep."""
        try:
            if victim == "a worker":
                workers = psutil.Process(sweep.pid).children()
                if not workers:
                    return False
                self.random.choice(workers).kill()
            elif victim == "the driver":
                sweep.kill()
                sweep.wait()
            else:
                kill_everything(sweep)
        except psutil.NoSuchProcess:
            return False
        return True

    def _damage(self, path: Path, damage: str) -> None:
        content = bytearray(path.read_bytes())
        position = self.random.randrange(len(content))
        if damage == "deletion":
            path.unlink()
        elif damage == "truncation":
            path.write_bytes(content[:position])
        else:
            content[position] ^= 1 << self.random.randrange(8)
            path.write_bytes(content)

    def _sweep_after_damage(self, folder: Path, damaged: Path, what: str) -> str:
        if start_sweep(folder).wait(LONGEST_SWEEP_SECONDS) == 0:
            self._check_losses(folder, what)
            return RIGHT
        log = read_log(folder)
        if damaged.name not in log or "Traceback" in log:
            raise SoakError(f"After {what}, the sweep stopped without one message that names the file:\n{log}")
        return NAMED

    def _check_losses(self, folder: Path, what: str) -> None:
        losses = read_losses(folder)
        if losses != self.undisturbed_losses:
            raise SoakError(f"After {what}, the sweep ended on {losses}, and not on {self.undisturbed_losses}.")

    def _copy(self, source: Path, label: str) -> Path:
        folder = Path(tempfile.mkdtemp(prefix=f"{label}-", dir=self.scratch))
        return Path(shutil.copytree(source, folder, dirs_exist_ok=True))


def make_template(folder: Path) -> Path:
    """Writes the study file and a token store of made-up sentences."""
    texts = folder / "texts"
    texts.mkdir(parents=True)
    words = ["depth", "attends", "over", "earlier", "layers", "and", "the", "loss", "falls", "with", "compute"]
    chooser = random.Random(0)
    for number in range(40):
        (texts / f"{number}.txt").write_text(" ".join(chooser.choices(words, k=300)))
    command = [*ATTNRES, "prepare", "texts", "--out=store", "--validation-share=0.2"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    shutil.rmtree(texts)
    (folder / "study.yaml").write_text(STUDY)
    return folder


def start_sweep(folder: Path) -> subprocess.Popen[bytes]:
    """Starts or resumes the sweep in `folder`, with all that it prints in a new `log` there."""
    (folder / "log").unlink(missing_ok=True)
    with (folder / "log").open("wb") as log:
        command = [*ATTNRES, "sweep", "study.yaml", "--out=out"]
        return subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def kill_everything(sweep: subprocess.Popen[bytes]) -> None:
    """Kills a driver and its workers at one moment, as a power cut would."""
    sweep.send_signal(signal.SIGSTOP)  # So that it starts no further worker.
    for worker in psutil.Process(sweep.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
    sweep.kill()
    sweep.wait()


def interrupt_a_reported_run(folder: Path) -> str:
    """Sweeps until a reported run has two checkpoints and no result, kills everything, and returns that run's name."""
    sweep = start_sweep(folder)
    while sweep.poll() is None:
        for run in folder.glob("out/runs/*-seed[01]-*"):
            if len(checkpoint_steps(run)) >= 2 and not (run / "result.json").exists():
                kill_everything(sweep)
                (run / "result.json").unlink(missing_ok=True)  # It may have ended in that instant.
                return run.name
        time.sleep(0.02)
    raise SoakError(f"The sweep ended before it could be interrupted:\n{read_log(folder)}")


def checkpoint_steps(run: Path) -> list[int]:
    """Returns the steps of a run's whole checkpoints."""
    with contextlib.suppress(FileNotFoundError):
        return [int(name) for name in os.listdir(run / "checkpoints") if name.isdigit()]
    return []


def find_files(folder: Path, target: str, unfinished: str) -> list[Path]:
    """Returns the files that one of `TARGETS` stands for, without the empty ones."""
    newest = max(checkpoint_steps(folder / "out/runs" / unfinished))
    pattern = target.replace("UNFINISHED", unfinished).replace("NEWEST", str(newest))
    return sorted(path for path in folder.glob(pattern) if path.is_file() and path.stat().st_size > 0)


def read_losses(folder: Path) -> Losses:
    """Returns the status and the loss of each run and trial, as the tables print them, by the name of its folder."""
    losses: Losses = {}
    for table in ("results.csv", "tuning.csv"):
        with (folder / "out" / table).open(newline="") as file:
            losses |= {row["folder"]: (row["status"], row["loss"]) for row in csv.DictReader(file)}
    return losses


def read_log(folder: Path) -> str:
    return (folder / "log").read_text(errors="replace")


def main() -> None:
    """Runs the soak and prints its counts. After a failure, the folders are left to be looked at."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--damages", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--longest-wait", type=float, help="seconds between kills, by default half of a sweep's time")
    arguments = parser.parse_args()

    scratch = Path(tempfile.mkdtemp(prefix="attnres-soak-"))
    try:
        soak = Soak(scratch, arguments.seed, arguments.longest_wait)
        soak.kill_sweeps(arguments.kills)
        soak.damage_sweeps(arguments.damages)
    except SoakError as error:
        sys.exit(f"error: {error}\nThe folders are in {scratch}.")
    shutil.rmtree(scratch)
    for what, count in sorted(soak.counts.items()):
        print(f"{count} {what}")


if __name__ == "__main__":
    main()
