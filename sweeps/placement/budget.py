"""`attnres design`: the largest ladder whose plan stays within a budget of device-hours."""

import dataclasses
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from analysis.power import Noise, forecast
from analysis.sources.names import count_label
from attnres_jax.base.errors import UserError, suggest
from attnres_jax.base.paths import offline
from attnres_jax.config import STDLIB
from attnres_jax.parallel.hardware import CHIPS
from sweeps.placement.cpu_time import CpuClock
from sweeps.placement.schedule import MAX_DEVICES, make_schedule
from sweeps.placement.simulate import foresee
from sweeps.placement.utilisation import UtilisationSources
from sweeps.planning.design import ACCELERATOR, CPU, SIZES, Ladder
from sweeps.planning.layering import parse_document
from sweeps.planning.study import Study, load_study

BASELINE = "prenorm"
_MOST_HOURS = 1e8
# The share of the budget that a plan is to fill. The rest is for the trials that tuning adds to the fewest.
_AIM = 0.85
_LEAST, _MOST = 0.78, 0.95
_SEEDS = 3
_ROUNDS = 8
_BLOCKS_FOR_A_GAIN = 8
_LINE_LENGTH = 98
# The deviation of a run's loss between seeds. The first is an assumption; the second is our study `ladder`'s.
_NOISE = {ACCELERATOR: Noise.stated(0.005), CPU: Noise(pair=0.012, of_size=0.016, slope=0.17, misfit=0.022)}


class Designed(NamedTuple):
    text: str
    """The study file."""

    description: str
    """What it costs, could detect and needs, in lines that fit a terminal."""


class _Priced(NamedTuple):
    ladder: Ladder
    study: Study
    device_hours: float
    fits: bool


@dataclasses.dataclass
class Designer:
    """Looks for a study on one kind and number of devices."""

    chip: str
    """A key of `CHIPS`, or `cpu` for all the cores of this machine."""

    devices: int

    folder: Path
    """Where the study file will lie, from which its paths start."""

    utilisation: UtilisationSources

    def __post_init__(self) -> None:
        if self.chip not in (*CHIPS, "cpu"):
            raise UserError(f"--chip: '{self.chip}' is not known. {suggest(self.chip, [*CHIPS, 'cpu'])}")
        if not 1 <= self.devices <= MAX_DEVICES:
            raise UserError(f"--devices must be between 1 and {MAX_DEVICES:,}, got {self.devices}.")
        if self.chip == "cpu" and self.utilisation.stated:
            raise UserError("--chip cpu times this machine, so leave out --utilisation.")
        self._recipe = CPU if self.chip == "cpu" else ACCELERATOR
        self._clock = CpuClock() if self.chip == "cpu" else None

    def design(
        self, name: str, hours: float, variants: Sequence[str], plugins: Sequence[str], noise: Noise | None
    ) -> Designed:
        """Returns the study that makes the most of `hours`, in which each device's hours count.

        Raises:
            UserError: A variant is not known, or the budget is too small for five sizes.
        """
        if not 0 < hours <= _MOST_HOURS:
            raise UserError(f"--hours must be above 0 and at most {_MOST_HOURS:g}, got {hours:g}.")
        compared = list(dict.fromkeys([BASELINE, *(variants or ["block"])]))
        if len(compared) < 2:
            raise UserError(f"--variant: name a scheme to compare with {BASELINE}.")
        recipe = self._recipe
        width = recipe.least_width + (SIZES - 1) * recipe.head_dim
        corpus = STDLIB if recipe is CPU else "corpus"
        smallest = Ladder(recipe, compared, plugins, corpus, width, recipe.tokens_per_param, seeds=1)
        with offline(True):
            found = self._search(smallest, hours)
        if max(run.epochs or 0 for run in found.study.cells.values()) > 1:
            found = found._replace(ladder=dataclasses.replace(found.ladder, corpus="corpus"))
        description = self._describe(found, hours, noise)
        return Designed(found.ladder.text(name, description), description)

    def _search(self, smallest: Ladder, hours: float) -> _Priced:
        best = latest = self._price(smallest)
        if best.device_hours > hours or not best.fits:
            raise UserError(self._what_it_would_buy(best, hours))
        remat = False
        widest = math.inf
        for _ in range(_ROUNDS):
            wanted_flops = latest.ladder.rough_flops * _AIM * hours / latest.device_hours
            latest = self._price(_ladder_of(dataclasses.replace(smallest, remat=remat), wanted_flops, widest))
            if not latest.fits:
                widest = 0.85 * latest.ladder.largest_width if remat else widest
                remat = True
            elif best.device_hours < latest.device_hours <= _MOST * hours:
                best = latest
                if best.device_hours >= _LEAST * hours:
                    break
        return best

    def _price(self, ladder: Ladder) -> _Priced:
        document = parse_document(ladder.text("design").encode(), "the design", self.folder)
        study = load_study(document, [], need_corpus=False)
        stages = foresee(study, outcomes={})
        tasks = [task for stage in stages for task in stage.tasks]
        if self._clock is not None:
            return _Priced(ladder, study, self.devices * self._clock.hours(tasks), fits=True)
        assumed = self.utilisation.of((task.run for task in tasks), self.chip)
        try:
            schedule = make_schedule(stages, stages, study.config.jobs, self.devices, self.chip, assumed)
        except UserError:  # Not even the weights fit. The cost is only for the next guess.
            device_hours = sum(task.flops for task in tasks) / (assumed.share * CHIPS[self.chip].peak_flops * 3600)
            return _Priced(ladder, study, device_hours, fits=False)
        fits = all(slot.is_likely_to_fit for slot in schedule.slots)
        return _Priced(ladder, study, self.devices * schedule.hours, fits)

    def _what_it_would_buy(self, smallest: _Priced, hours: float) -> str:
        study = smallest.study
        all_flops = sum(task.flops for stage in foresee(study, outcomes={}) for task in stage.tasks)
        left = all_flops * hours / smallest.device_hours
        affordable = []
        for size in study.sizes:
            left -= sum(study.cells[size, variant].account.flops for variant in study.config.variants)
            affordable += [size] if left >= 0 else []
        bought = f"one untuned run of each variant at {', '.join(affordable)}" if affordable else "not one pair of runs"
        return (
            f"{hours:g} {self.chip}-hours buy {bought}. The least study of {SIZES} sizes, {study.sizes[0]} to "
            f"{study.sizes[-1]} with tuning and one seed, takes {_rounded_up(smallest.device_hours)}."
        )

    def _describe(self, found: _Priced, hours: float, noise: Noise | None) -> str:
        ladder, study = found.ladder, found.study
        accounts = [study.cells[size, BASELINE].account for size in study.sizes]
        params = " to ".join(_count(account.params) for account in (accounts[0], accounts[-1]))
        cost = f"It is estimated at {found.device_hours:.3g} of the {hours:g} {self.chip}-hours"
        if self._recipe is CPU:
            cost += f", or {60 * found.device_hours / self.devices:.0f} minutes on all cores, from steps timed here."
        else:
            share = self.utilisation.of(study.cells.values(), self.chip)
            cost += f", or {found.device_hours / self.devices:.3g} hours on {self.devices}"
            cost += f", at {share.share:.0%} of the peak."
            if share.basis == "backbone":
                cost += " That share needs perfect kernels, and a real run may take twice as long: measure a --pilot."
        text = f"The largest run needs {_count(accounts[-1].tokens)} tokens of text"
        commands = []
        if ladder.corpus == STDLIB:
            text += ", which the built-in corpus has."
        else:
            text += ", in a store beside the study file:"
            tokenizer = "" if self._recipe is CPU else " --tokenizer openai-community/gpt2"
            commands.append(f"  attnres prepare FILES... --out corpus{tokenizer}")
        flops = [account.flops for account in accounts]
        detectable = forecast(noise or _NOISE[self._recipe], flops, ladder.seeds, len(ladder.variants) - 1).describe()
        if noise is None and self._recipe is CPU:
            detectable += " That pilot is our study `ladder`."
        shapes = f"{SIZES} sizes of {params} parameters, and {ladder.blocks(ladder.largest_width)} blocks at most."
        if ladder.blocks(ladder.largest_width) < _BLOCKS_FOR_A_GAIN:
            shapes += f" In our studies AttnRes helped only from {_BLOCKS_FOR_A_GAIN} blocks on."
        paragraphs = [f"{shapes} {cost}", detectable, text]
        return "\n".join([*(textwrap.fill(one, _LINE_LENGTH, break_on_hyphens=False) for one in paragraphs), *commands])


def _ladder_of(smallest: Ladder, flops: float, widest: float) -> Ladder:
    """Spends `flops` first on seeds, then on width, and what is left on longer training."""
    ladder = dataclasses.replace(smallest, seeds=min(max(int(flops / smallest.rough_flops), 1), _SEEDS))
    while True:
        wider = dataclasses.replace(ladder, largest_width=ladder.largest_width + ladder.recipe.head_dim)
        if wider.rough_flops > flops or wider.largest_width > widest:
            break
        ladder = wider
    tokens_per_param = ladder.tokens_per_param * max(flops / ladder.rough_flops, 1)
    return dataclasses.replace(ladder, tokens_per_param=round(tokens_per_param, 1))


def _count(number: int) -> str:
    return count_label(float(f"{number:.3g}"))


def _rounded_up(hours: float) -> str:
    unit = 10.0 ** (math.floor(math.log10(hours)) - 1)
    return f"{math.ceil(hours / unit) * unit:.10g}"
