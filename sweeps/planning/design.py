"""The ladder that `attnres design` writes: its shapes, tokens, batches and tuning, as the text of a study file."""

import dataclasses
import json
import textwrap
from collections.abc import Sequence

SIZES = 5
_WIDEST_OVER_NARROWEST = 2.5
# The best batch in tokens is about this factor times this power of a run's FLOPs (DeepSeek LLM, arXiv 2401.02954).
_BATCH_FACTOR = 0.292
_BATCH_EXPONENT = 0.3271
# A batch is whole rows for each GPU of a node.
_ROWS_UNIT = 8
_LEAST_ROWS = 16


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What all ladders on one kind of device share. It is that of our studies `ladder_gpu` or `ladder`."""

    head_dim: int
    """Every width is a multiple of it."""

    least_width: int

    shape: tuple[int, int]
    """The blocks and the width of one sensible model. The blocks grow with the root of the width."""

    context: int
    tokens_per_param: float
    eval_tokens: int
    vocab_size: int
    dtype: str
    lrs: tuple[float, ...]


ACCELERATOR = Recipe(
    head_dim=64,
    least_width=128,
    shape=(12, 768),
    context=1024,
    tokens_per_param=20,
    eval_tokens=2**23,
    vocab_size=50_304,
    dtype="bfloat16",
    lrs=(0.002, 0.004, 0.008),
)
CPU = Recipe(
    head_dim=4,
    least_width=12,
    shape=(4, 32),
    context=32,
    tokens_per_param=6,
    eval_tokens=2**15,
    vocab_size=257,
    dtype="float32",
    lrs=(0.02, 0.04, 0.08),
)


@dataclasses.dataclass(frozen=True)
class Ladder:
    """One candidate for a study."""

    recipe: Recipe
    variants: Sequence[str]
    plugins: Sequence[str]
    corpus: str
    largest_width: int
    tokens_per_param: float
    seeds: int
    remat: bool = False

    @property
    def widths(self) -> list[int]:
        """Five different ones, evenly spaced in logs as far as their unit allows."""
        unit = self.recipe.head_dim
        smallest = max(self.largest_width / _WIDEST_OVER_NARROWEST, self.recipe.least_width)
        widths: list[int] = []
        for index in range(SIZES):
            ideal = smallest * (self.largest_width / smallest) ** (index / (SIZES - 1))
            widths.append(max(unit * round(ideal / unit), widths[-1] + unit if widths else 0))
        return widths

    @property
    def rough_flops(self) -> float:
        """Those of all reported runs. They only guide the search, and a plan has the last word."""
        return self.seeds * len(self.variants) * sum(map(self._flops, self.widths))

    def blocks(self, width: int) -> int:
        blocks, at_width = self.recipe.shape
        return max(round(blocks * (width / at_width) ** 0.5), 2)

    def name(self, width: int) -> str:
        return f"{self.blocks(width)}x{width}"

    def text(self, name: str, forecast: str = "") -> str:
        """Returns the study file. The forecast is a comment, since a description would go into the report."""
        recipe = self.recipe
        widths = self.widths
        names = [self.name(width) for width in widths]
        model = f"head_dim: {recipe.head_dim}, dtype: {recipe.dtype}" + ", remat: true" * self.remat
        if recipe is ACCELERATOR:
            model += f", vocab_size: {recipe.vocab_size}"
        data = f"corpus: {_quoted(self.corpus)}, context: {recipe.context}, eval_tokens: {recipe.eval_tokens}"
        lines = [
            textwrap.indent(forecast, "# "),
            f"name: {_quoted(name)}",
            "base:",
            *([f"  plugins: {_quoted(self.plugins)}"] if self.plugins else []),
            f"  model: {{{model}}}",
            f"  data: {{{data}}}",
            f"  train: {{tokens_per_param: {self.tokens_per_param:g}}}  # The cost is in proportion to this.",
            "  # With base_width, the best rate hardly moves with the width.",
            f"  optimizer: {{name: muon, warmup: 0.05, base_width: {widths[0]}}}",
            "sizes:  # Blocks x width. A batch counts sequences.",
            *(
                f"  {size}: {{model: {{blocks: {self.blocks(width)}, width: {width}, "
                f"heads: {width // recipe.head_dim}}}, train: {{batch: {self._batch(width)}}}}}"
                for size, width in zip(names, widths, strict=True)
            ),
            f"variants: {_quoted(self.variants)}  # The first is the baseline.",
            f"seeds: {list(range(self.seeds))}",
            "tuning:  # All variants get equally many trials, for the rate and for what their schemes declare.",
            "  protocol: equal",
            f"  lrs: {list(recipe.lrs)}  # The grid grows by itself where it must.",
            f"  sizes: [{names[0]}, {names[1]}]  # Their values are carried to the larger sizes,",
            f"  check_size: {names[3]}  # and the rate is checked here.",
            "jobs: auto",
        ]
        return "\n".join(lines) + "\n"

    def _flops(self, width: int) -> float:
        params = 12 * self.blocks(width) * width**2
        attention = self.blocks(width) * width * self.recipe.context
        return 6 * (params + attention + width * self.recipe.vocab_size) * self.tokens_per_param * params

    def _batch(self, width: int) -> int:
        if self.recipe is CPU:  # The law was fitted to far larger runs, and would leave these too few steps.
            return _LEAST_ROWS
        rows = _BATCH_FACTOR * self._flops(width) ** _BATCH_EXPONENT / self.recipe.context
        unit = _ROWS_UNIT * 2 ** max(int(rows / (4 * _ROWS_UNIT)).bit_length() - 1, 0)
        return max(unit * round(rows / unit), _LEAST_ROWS)


def _quoted(value: str | Sequence[str]) -> str:
    """JSON is YAML too, and keeps any name as it is."""
    return json.dumps(value, ensure_ascii=False)
