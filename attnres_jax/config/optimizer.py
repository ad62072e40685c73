"""The section `optimizer`, with the lengths of the schedule's phases."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import Count, CountOrZero, Mark, NonNegative, Positive, Settings, Share

OPTIMIZERS = ("adamw", "muon")

BelowOne = Annotated[float, Field(ge=0, lt=1)]


class QueryOptimizerConfig(Settings):
    """How the depth queries of AttnRes are trained. The paper does not say how it trains them."""

    name: Literal["adamw", "muon"] = "adamw"
    """The optimizer of the depth queries."""

    lr_scale: NonNegative = 1.0
    """Their learning rate, as a multiple of `optimizer.lr`."""

    weight_decay: NonNegative = 0.0
    """Their weight decay."""


class OptimizerConfig(Settings):
    """The optimizer and its schedule. `training/optimizer.py` builds them from these settings."""

    name: str = "adamw"
    """`adamw`, `muon` or a [plugin's](../guides/backbones.md#an-optimizer-of-your-own). Muon takes the matrices of
    the sublayers and leaves the rest to AdamW."""

    settings: Annotated[dict[str, Any], Mark.RESOLVED_IN_IDENTITY] = Field(default_factory=dict)
    """The settings of a plugin's optimizer."""

    lr: Positive = 3e-3
    """The peak learning rate."""

    base_width: Count | None = None
    """The width at which `lr` applies as it is. Other widths scale their rates from it (muP), so that one `lr` suits
    them all. By default nothing is scaled. See [transfer](../guides/tuning.md#transfer-across-widths)."""

    b1: BelowOne = 0.9
    """The decay of AdamW's first moment."""

    b2: BelowOne = 0.95
    """The decay of AdamW's second moment."""

    eps: Positive = 1e-8
    """What AdamW adds to its denominator."""

    weight_decay: NonNegative = 0.1
    """Decoupled weight decay, which is multiplied by the learning rate."""

    clip: Positive = 1.0
    """The bound on the global norm of the gradient."""

    schedule: Literal["cosine", "wsd"] = "cosine"
    """How the rate falls after the warm-up. `wsd` is warmup-stable-decay: it stays at the peak until the cooldown."""

    warmup: BelowOne = 0.1
    """The share of the steps over which the rate rises linearly to its peak."""

    warmup_steps: CountOrZero | None = None
    """The warm-up as a number of steps, in place of `warmup`. Runs of different lengths then start alike."""

    cooldown: Share = 0.2
    """Under `wsd`, the share of the steps over which the rate falls linearly."""

    final_lr: Share = 0.1
    """The rate of the last step, as a share of the peak."""

    qk_clip: Positive | None = None
    """The largest attention logit that QK-Clip allows. By default there is no QK-Clip."""

    queries: QueryOptimizerConfig = QueryOptimizerConfig()
    """For the depth queries of AttnRes."""

    def steps_of_warmup(self, steps: int) -> int:
        """Returns how many of a run's `steps` updates warm up."""
        if self.warmup_steps is not None:
            return self.warmup_steps
        return round(self.warmup * steps)

    def share_of_warmup(self, steps: int) -> float:
        """Returns the share of a run's `steps` updates that warm up, in whichever unit that was set."""
        if self.warmup_steps is not None:
            return self.warmup_steps / steps
        return self.warmup

    def steps_of_cooldown(self, steps: int) -> int:
        """Returns over how many of a run's `steps` updates the rate falls under `wsd`."""
        return round(self.cooldown * steps)

    def fork_step(self, steps: int) -> int:
        """Returns the last update before the cooldown. Up to it, a `wsd` run is the same as any longer one."""
        return steps - self.steps_of_cooldown(steps)

    def check_length(self, steps: int) -> None:
        """Refuses a run of `steps` updates that is too short for `warmup_steps`."""
        if self.warmup_steps is None:
            return
        room = self.fork_step(steps) if self.schedule == "wsd" else steps
        if self.warmup_steps > room:
            before_cooldown = " before its cooldown" if room < steps else ""
            raise UserError(
                f"optimizer.warmup_steps ({self.warmup_steps}) exceeds the {room} steps that the run takes"
                f"{before_cooldown}. Shorten the warm-up, or train for longer."
            )

    @pydantic.model_validator(mode="after")
    def _check_settings(self) -> Self:
        if self.settings and self.name in OPTIMIZERS:
            raise ValueError(f"settings is for a plugin's optimizer, and {self.name} has no use for it.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_schedule(self) -> Self:
        sets_cooldown = self.cooldown != OptimizerConfig.model_fields["cooldown"].default
        if self.schedule == "cosine" and sets_cooldown:
            raise ValueError("cooldown needs `schedule: wsd`.")
        sets_warmup = self.warmup != OptimizerConfig.model_fields["warmup"].default
        if self.warmup_steps is not None and sets_warmup:
            raise ValueError("set either warmup or warmup_steps, not both.")
        if self.schedule == "wsd" and self.warmup_steps is None and self.warmup + self.cooldown > 1:
            raise ValueError(f"warmup ({self.warmup}) and cooldown ({self.cooldown}) add up to more than 1.")
        return self
