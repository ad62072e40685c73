"""The records in a run's folder: what the run is, and how it ended."""

import math
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import pydantic

from attnres_jax.records.checkpoints import list_checkpoints
from attnres_jax.records.files import CheckedRecord, Record
from attnres_jax.records.metrics import read_metrics
from attnres_jax.records.status import Status, has_collapsed
from attnres_jax.records.store import Vocabulary

# A shorter run's time says more about warming up than about its steps.
LEAST_TIMED_STEPS = 100
# Among `Timings.setups`: code that no real study would run, and time from before setups were recorded.
UNOPTIMISED = "unoptimised"
UNKNOWN_SETUP = "unknown"


class ModelShape(Record):
    """The dimensions by which figures arrange runs."""

    blocks: int
    """Transformer blocks, of two sublayers each."""

    width: int

    heads: int

    sublayers_per_block: int | None
    """The block size of an AttnRes scheme, with its default resolved. Other schemes have None."""


class RunFacts(Record):
    """What is known of a run before it trains. Plans, a study's manifest and the run's own records share it."""

    variant: str

    size: str

    seed: int
    """The seed of its initial weights and of the order of its batches."""

    params: int
    """The parameters that one token uses, without the embedding and the head."""

    tokens: int
    """The tokens that it trains on."""

    flops: float
    """The FLOPs of the whole training, as docs/explanations/models.md counts them."""

    lr: float | None
    """The peak learning rate. In a study's manifest it is None until tuning has settled it."""

    steps: int
    """The number of updates."""

    epochs: float | None
    """Passes over the training split. It is None in a plan that was made without the corpus."""

    schedule: str
    """The shape of the learning rate's decay."""

    warmup: float
    """The share of the steps that warm up."""

    fingerprints: dict[str, str]
    """A hash for each of `fairness.SHARED_BY_ALL`. It is empty in a plan that was made without the corpus."""

    shape: ModelShape

    total_params: int
    """All parameters, with the embedding, the head and every expert."""

    params_by_part: dict[str, int]
    """The parameters that one token uses in the backbone, the residual scheme, the embedding and the head."""

    flops_by_part: dict[str, float]
    """`flops`, split into matmuls, attention scores, the head and depth mixing."""

    mixing_count: Literal["declared", "traced"] | None = None
    """Whether the scheme stated the FLOPs of its depth mixing, or they were counted from its traced program. Without
    this field they are as stated, which was zero for a scheme that stated none."""

    warmup_steps: int | None = None
    """The number of steps that warm up, if the warm-up was set that way."""

    trunk: str | None = None
    """A hash of the defining settings without the length. Runs that share it are one run up to their cooldowns."""

    horizon: float | None = None
    """Its length in tokens per parameter, if it is one of a study's `horizons`."""

    held_out_tokens: int | None = None
    """The tokens in the validation split of its corpus."""

    held_out_share: float | None = None
    """Their share of all the tokens of the corpus."""


class RunHeader(RunFacts):
    """What both of a run's files say, so that each can be read without the other."""

    identity: str
    """A hash of everything that decides the run's result."""

    vocabulary: Vocabulary
    """That of the corpus, from which the tokenizer can be loaded again."""

    config: dict[str, Any]
    """Every setting, as `RunConfig` dumps them. They stay plain here, since checking them would load JAX."""


class RunRecord(RunHeader, CheckedRecord):
    """It is written before the run starts, and tells a worker what to train."""

    FILE: ClassVar[str] = "run.json"

    defining_settings: dict[str, Any]
    """What the identity is the hash of, by dotted key."""

    open_settings: list[str] = pydantic.Field(default_factory=list)
    """Those of `mesh` and `train.accumulate` that the user did not set, and that the worker therefore chooses."""


class Timings(Record):
    """Seconds by activity, summed over restarts. Work that a crash threw away is not counted."""

    steady: float
    """In training steps, apart from each process's first and from profiled ones."""

    steady_steps: int

    compile: float
    """In compiling, and in each process's first step."""

    evaluation: float
    """In computing validation losses."""

    diagnostics: float
    """In measuring the magnitudes by sublayer."""

    checkpoint: float
    """In waiting for checkpoints."""

    data: float = 0.0
    """In waiting for training batches while the devices were idle. It is no part of `steady`."""

    steady_device_seconds: float | None = None
    """`steady`, with each part multiplied by the number of devices that it ran on."""

    setups: list[str] | None = None
    """The processor and the compiler's version and settings during `steady`, in order of use."""

    reference: float | None = None
    """In a fixed reference program that ran between its steps. Other work on the machine slows that too."""

    reference_calls: int | None = None
    """How often that ran. It does not in a run that is too short to be timed, or is compiled without optimisation."""


class EvalScore(Record):
    """How a model does on a further validation set, or on one corpus of its mixture."""

    loss: float
    """The validation loss in nats per token."""

    bits_per_byte: float | None
    """The same per byte of text. It is None for token files that came without their tokenizer."""

    fingerprint: str
    """A hash of the tokens that were scored. Only losses with the same one can be compared."""


class Outcome(Record):
    """How a run ended. This is all that a sweep needs in order to decide what to train next."""

    status: Literal[Status.FINISHED, Status.COLLAPSED, Status.DIVERGED, Status.FAILED]
    """Whether it finished, collapsed, diverged or failed."""

    val_loss: float | None
    """The final validation loss in nats per token. Only a run that finished or collapsed has one."""

    imported_from: str | None = None
    """For a model that `attnres import` made, its source. It counts as finished after no steps, and has no loss."""

    @property
    def is_done(self) -> bool:
        """Whether training it again would be pointless. One that collapsed or diverged would do so again."""
        return self.status != Status.FAILED

    @property
    def has_final_weights(self) -> bool:
        """Whether it trained to its last step, and its weights there can be used."""
        return self.status in (Status.FINISHED, Status.COLLAPSED)

    @pydantic.model_validator(mode="after")
    def _check_loss(self) -> Self:
        if self.has_final_weights and self.val_loss is None and not self.imported_from:
            raise ValueError(f"the run {self.status} but has no val_loss")
        return self


class Measurements(Outcome):
    """What training measured. A failed run has `error`, and lacks the fields that have a default."""

    error: str | None = None
    """The first line of the error that made it fail."""

    steps_done: int | None = None
    """The steps that it took, which for a diverged run are fewer than planned."""

    resumed_from_step: int
    """The step of the checkpoint that its last process started from, or 0."""

    mesh: dict[str, int]
    """The size of each axis of its last process's device mesh."""

    accumulate: int | None = None
    """The parts in which that process took a batch."""

    padded_rows: int | None = None
    """The masked rows that it added to each batch, if it added any."""

    backends: dict[str, str] | None = None
    """The implementations that it took for `attention`, for `depth` mixing and for any `experts`."""

    fallbacks: list[str] | None = None
    """A sentence for each kernel of its accelerator that it had to do without."""

    hosts: int | None = None
    """The number of processes that trained it together."""

    device: str | None = None
    """The kind of device, as JAX names it."""

    seconds: float | None
    """Device-seconds for all its steps at the steady rate. The wall-clock multiplier rests on this."""

    clock: Timings | None = None
    """Where its time went."""

    shares: list[str] | None = None
    """What its timed steps ran on, such as `2 CPU cores`, in order of use. With several, `seconds` mixes them."""

    divergence: str | None = None
    """Why it counts as diverged, if it does."""

    eval_corpora: dict[str, EvalScore] | None = None
    """The final scores on the further validation sets, by name. Only a finished run that set some has them."""

    ancestors_windows: dict[str, int] | None = None
    """For a run with a parent, how many windows its ancestors had read of each order of batches."""


class Result(RunHeader, Measurements, CheckedRecord):
    """It is written when the run ends, in whichever way. A run that was only stopped has none."""

    FILE: ClassVar[str] = "result.json"

    versions: dict[str, str]
    """The versions of Python and of the packages that computed it."""

    ended: str
    """When it ended, in ISO 8601 and UTC."""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Returns the result in `folder`, if any. Earlier versions stored a collapsed run as finished."""
        result = super().read(folder)
        return result and result.checked_for_collapse(folder)

    def checked_for_collapse(self, folder: Path) -> Self:
        """Returns this result, with the status `COLLAPSED` if the training curve in `folder` shows a collapse."""
        uniform = math.log(self.vocabulary.size)
        if self.status != Status.FINISHED or self.val_loss is None:
            return self
        if not has_collapsed(self.val_loss, reached=0, uniform=uniform):  # No curve could change that.
            return self
        try:
            lines = read_metrics(folder, on_damage=lambda _: None)
        except OSError:  # Whoever shows the curves names the file, as they name its damaged lines.
            return self
        curve = [line.loss for line in lines if line.loss is not None]
        # A run that only overfitted ends on a low training loss.
        if curve and has_collapsed(min(self.val_loss, curve[-1]), min(curve), uniform):
            return self.model_copy(update={"status": Status.COLLAPSED})
        return self


def last_checkpoint(run_folder: Path) -> int | None:
    """Returns the step of a run's newest whole checkpoint, or None if it has none. A fork does not count."""
    return max((checkpoint.step for checkpoint in list_checkpoints(run_folder)), default=None)
