"""The share of a chip's peak FLOP/s that a plan's hours assume."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from analysis.sources.reading import read_source
from attnres_jax.base.errors import UserError
from attnres_jax.parallel import hardware
from attnres_jax.records.status import Status
from sweeps.planning.runs import Run

Basis = Literal["stated", "pilot", "backbone"]

# Estimated from compiled steps, and never measured. docs/guides/jobs.md has the method.
ESTIMATES = {"dense": 0.48, "kimi_linear": 0.30}


class Utilisation(NamedTuple):
    """A share of the peak, and where it comes from."""

    share: float
    basis: Basis


@dataclasses.dataclass(frozen=True)
class UtilisationSources:
    """What a plan is told about utilisation. A stated share wins over a measured one, and that over the estimate."""

    stated: float | None = None

    measured: Mapping[tuple[str, str], float] = dataclasses.field(default_factory=dict)
    """What a pilot reached, by the chip's short name and the backbone."""

    def __post_init__(self) -> None:
        if self.stated is not None and not 0 < self.stated <= 1:
            raise UserError(f"--utilisation must be a share between 0 and 1, got {self.stated}.")

    def of(self, runs: Iterable[Run], chip: str) -> Utilisation:
        """Returns the one share at which `runs` take as long as each would at that of its own backbone."""
        if self.stated is not None:
            return Utilisation(self.stated, "stated")
        flops: dict[str, float] = {}
        for run in runs:
            backbone = "kimi_linear" if run.config.model.has("moe") else "dense"
            flops[backbone] = flops.get(backbone, 0.0) + run.account.flops
        total = sum(flops.values())
        shares = {backbone: self.measured.get((chip, backbone), ESTIMATES[backbone]) for backbone in flops}
        share = 1 / sum(flops[backbone] / total / shares[backbone] for backbone in flops)
        is_measured = all((chip, backbone) in self.measured for backbone in flops)
        return Utilisation(share, "pilot" if is_measured else "backbone")


def measure_utilisation(pilot: str) -> dict[tuple[str, str], float]:
    """Returns, by chip and backbone, the share of the peak that a pilot's runs of its largest size reached together."""
    runs, _ = read_source(pilot, {}, {}, [], False)
    columns = ["device", "model.backbone", "model.feed_forwards", "size", "status", "params", "flops", "seconds"]
    timed = runs.frame.reindex(columns=columns)
    pattern = timed.pop("model.feed_forwards").astype(str)
    timed.loc[pattern.str.contains('"mlp"', na=False), "model.backbone"] = "dense"
    timed.loc[pattern.str.contains('"moe"', na=False), "model.backbone"] = "kimi_linear"
    timed = timed.dropna()
    timed = timed[(timed.status == Status.FINISHED) & (timed.seconds > 0)]
    measured = {}
    for (device, backbone), alike in timed.groupby(["device", "model.backbone"]):
        chip = hardware.chip_name(str(device))
        if chip is not None:
            largest = alike[alike["size"] == alike.sort_values(["params", "flops"])["size"].iloc[-1]]
            flops_per_device_second = largest.flops.sum() / largest.seconds.sum()
            measured[chip, str(backbone)] = float(flops_per_device_second / hardware.CHIPS[chip].peak_flops)
    return measured
