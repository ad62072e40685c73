"""A user's options for `sbatch`, and what each kind of job takes of them."""

import argparse
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Self

from attnres_jax.base.errors import UserError

# Slurm gives a task one CPU, however many GPUs it has to feed.
_CPUS_PER_GPU = 4
# The options that size a training job, by what they ask for. The follow-up takes none of them.
_RESOURCES = {
    "gpus": ("--gpus", "-G"),
    "gpus_per_node": ("--gpus-per-node", "--gpus-per-task"),
    "gres": ("--gres",),
    "cpus": ("--cpus-per-task", "-c", "--cpus-per-gpu", "--mincpus"),
    "memory": ("--mem", "--mem-per-cpu", "--mem-per-gpu"),
    "other": ("--constraint", "-C", "--gpu-bind", "--gres-flags", "--nodelist", "-w", "--signal", "--switches"),
}
# Both `--gres=gpu:h100:8` and `--gpus=h100:8` may leave the type out, and the first also the count.
_IN_GRES = re.compile(r"(?<![^,])((?:gres[/:])?gpu)(?::(?P<type>[^:,]*[^\d:,][^:,]*))?(?::(?P<count>\d+))?(?![^,])")
_IN_GPUS = re.compile(r"(?:(?P<type>[^:,]+):)?(?P<count>\d+)")


@dataclasses.dataclass(frozen=True)
class SbatchOptions:
    """The options of a launch. A training job has one task on each of its `nodes`."""

    given: Sequence[str]
    nodes: int
    asked: argparse.Namespace
    """The last value of each kind in `_RESOURCES`, and `exclusive`."""

    common: Sequence[str]
    """The rest, such as the account, the partition and the time limit."""

    @classmethod
    def parse(cls, given: Sequence[str], nodes: int) -> Self:
        parser = _parser(_RESOURCES)
        parser.add_argument("--exclusive", nargs="?", const="yes")
        try:
            asked, common = parser.parse_known_args(given)
        except argparse.ArgumentError as error:
            raise UserError(f"--sbatch: {error}. Write it as in --sbatch=--gpus=8.") from None
        return cls(given, nodes, asked, common)

    @property
    def gpus(self) -> int:
        """The GPUs of a job, on all its nodes together."""
        found = self._gpu_request()
        if found is None:
            return 0
        return int(found["count"] or 1) * (1 if self.asked.gpus else self.nodes)

    @property
    def gpu_type(self) -> str | None:
        """The site's name for them, if the user gave one."""
        found = self._gpu_request()
        return found["type"] if found else None

    @property
    def can_shrink(self) -> bool:
        """Whether a job can take fewer GPUs and be billed for fewer."""
        return self.gpus > 1 and self.nodes == 1 and not self.asked.exclusive

    def for_training(self, gpus: int, memory_gib: int | None) -> list[str]:
        """Returns the options of a job with so many GPUs, with CPUs and memory unless the user has asked for some."""
        options = list(self.given)
        if gpus != self.gpus:
            kind = "gpus" if self.asked.gpus else "gpus_per_node" if self.asked.gpus_per_node else "gres"
            _, others = _parser([kind]).parse_known_args(self.given)
            options = [*others, self._asking_for(gpus)]
        if gpus and not (self.asked.cpus or self.asked.exclusive):
            options.append(f"--cpus-per-gpu={_CPUS_PER_GPU}")
        if memory_gib and not self.asked.memory:
            options.append(f"--mem={memory_gib}G")
        return options

    def _gpu_request(self) -> re.Match[str] | None:
        text = self.asked.gpus or self.asked.gpus_per_node
        if not text:
            return _IN_GRES.search(self.asked.gres or "")
        found = _IN_GPUS.fullmatch(text)
        if found is None:
            raise UserError(f"--sbatch: give the GPUs as a count or as TYPE:COUNT, got '{text}'.")
        return found

    def _asking_for(self, gpus: int) -> str:
        """Uses the option that the user did, since a site may take only that one."""
        request = f"{self.gpu_type}:{gpus}" if self.gpu_type else str(gpus)
        if self.asked.gpus:
            return f"--gpus={request}"
        if self.asked.gpus_per_node:
            is_per_task = any(option.startswith("--gpus-per-task") for option in self.given)
            return f"--gpus-per-{'task' if is_per_task else 'node'}={request}"
        return "--gres=" + _IN_GRES.sub(lambda found: f"{found[1]}:{request}", self.asked.gres)


def _parser(kinds: Iterable[str]) -> argparse.ArgumentParser:
    """Reads these kinds of option in every spelling that sbatch takes, such as `-G8` and `--gpus 8`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for kind in kinds:
        parser.add_argument(*_RESOURCES[kind], dest=kind, type=str.strip)
    return parser
