"""Which role a column plays, and in which unit, as far as its header tells."""

import functools
import re
from collections.abc import Iterable

from analysis.sources.names import words
from analysis.sources.tables.numbers import unit_factor
from attnres_jax.records.study import MISMATCHES

SCALE = ("params", "tokens", "flops")
NUMERIC = (*SCALE, "loss", "lr", "seconds")
# The roles that say which rows are checkpoints of one training run.
PROGRESS = ("run", "step")
ROLES = tuple(dict.fromkeys(["variant", "size", "seed", *NUMERIC, "status", *MISMATCHES, *PROGRESS]))

_LONGEST_HEADER = 200
_BRACKETED = re.compile(r"[(\[]([^)\]]*)[)\]]")
_SECTION_SEPARATOR = re.compile(r"[/.](?![^(\[]*[)\]])")

_HELD_OUT = "(val|valid|validation|eval|evaluation|test|dev)"
_PARAMS = "(params?|parameters?)"
_COUNT = "(n |num |number of |no of |total |model )?"
_NLL = "(nll|cross entropy|xent)"
_BPB = "(bpb|bits per byte)"
# Patterns over a header's words, best first. One that starts with `~` also matches the last part of `a/b` or `a.b`.
# Some keys are no roles, but what a header may turn out to be once its values are seen.
_PATTERNS = {
    "variant": ["variant", "~variant( name)?|(residual )?scheme|residual|method|arm|architecture|arch"],
    "size": ["size", "~size (name|label)|model size|scale"],
    "seed": ["seed", "~(random |rng |init )?seed"],
    "params": [
        _PARAMS,
        "n",
        f"~(active|activated|eff|effective) {_PARAMS}",
        f"~{_COUNT}{_PARAMS}( count)?|nparams",
        f"~(non ?embed(ding)? {_PARAMS}|({_PARAMS}|n) no emb(ed)?)",
        f"~{_PARAMS} (active|activated)( precise| exact)?",
    ],
    "tokens": ["tokens", "d", f"~{_COUNT}(train |training )?tokens?( seen| count| trained)?|dataset size"],
    "flops": ["flops?", "c", "~(total |train |training )*(flops?|compute)( budget| flops?)?", "budget"],
    "loss": [
        f"(final |best )?{_HELD_OUT} loss|loss {_HELD_OUT}",
        "(final )?loss|cross entropy|nll",
        f"(.* )?{_HELD_OUT} (.* )?loss",
        f"(.* )?{_HELD_OUT} (.* )?{_NLL}",
        f"(.* )?{_HELD_OUT} (.* )?{_BPB}",
        ".* loss|loss .*",
        f"(.* )?{_NLL}( .*)?",
        f"(.* )?{_BPB}( .*)?",
        "l",
    ],
    "lr": ["lr", "~(peak |max |base )?(lr|learning rate)"],
    "seconds": ["seconds", "(train |training |wall |wall clock |gpu |tpu |device )+(time)?|runtime|duration"],
    "status": ["status|state", "(run|job|exit) (status|state)"],
    "corpus": ["corpus", "dataset( name)?"],
    "tokenizer": ["~tokeni[sz]er"],
    "packing": ["packing"],
    "eval_set": [f"{_HELD_OUT} (set|data|dataset)"],
    "schedule": ["~(lr )?scheduler?"],
    "warmup": ["~warm ?up( share| ratio| fraction| steps)?"],
    "run": ["~run( name| id)?"],
    "step": [
        "~(global |train |training |current |checkpoint |ckpt )?(step|iter|iteration|update)( num| number)?",
        "steps|iters|iterations|updates|checkpoint|ckpt",
        "~epoch",
    ],
    "perplexity": [f"(.* )?{_HELD_OUT} (.* )?(ppl|perplexity)", "(.* )?(ppl|perplexity)( .*)?"],
    "score": [
        r"(.* )?(acc|accuracy|score|f1|bleu|rouge\w*|reward|em|exact match|pass \d+|win rate|precision|recall|auc"
        r"|mmlu|hellaswag|arc|piqa|winogrande|lambada|gsm8k|humaneval)( .*)?"
    ],
    "run beside a step": ["name|id|experiment( name| id)?"],
    "variant or name": ["model( name| type)?|name|run( name)?|group|config|experiment|label|type"],
}
# Headers with the word `loss` that hold an auxiliary term or a hyperparameter.
_NOT_THE_LOSS = re.compile(
    r"\b(z|aux|auxiliary|balance|balancing|lb|router|moe|reg|regulari[sz]ation|kl) loss\b"
    r"|\bloss (weight|coef\w*|scale|scaling|factor|type|fn|function)\b"
)


def candidates(headers: Iterable[str], role: str) -> list[str]:
    """Returns the headers that fit `role` best. More than one is a tie."""
    ranks = {header: _rank(header, role) for header in headers}
    best = min((rank for rank in ranks.values() if rank is not None), default=None)
    return [header for header, rank in ranks.items() if rank is not None and rank == best]


def looks_like(header: str, role: str) -> bool:
    """Tells whether the header fits `role` at all, however well another does."""
    return _rank(header, role) is not None


def is_about_evaluation(header: str) -> bool:
    """Tells whether the header has a word such as `eval` or `test`."""
    return any(re.fullmatch(_HELD_OUT, word) for word in words(header))


def is_bits_per_byte(header: str) -> bool:
    """Tells whether a loss under this header is in bits per byte."""
    return re.search(rf"\b{_BPB}\b", " ".join(words(header))) is not None


def split_unit(header: str, role: str) -> tuple[str, float]:
    """Splits a header into its words and its unit: `Params (M)` is `params` and 1e6, `gflops` is `flops` and 1e9."""
    factor = 1.0
    for note in _BRACKETED.findall(header):
        factor *= unit_factor(note, role) or 1.0
    parts = words(_BRACKETED.sub(" ", header))
    if factor != 1 or role == "loss":
        return " ".join(parts), factor

    for start in range(len(parts)):
        name = parts[:start]
        suffix = " ".join(parts[start:])
        suffix_factor = unit_factor(suffix, role)
        # A whole header as short as `d` or `m` is a symbol, and no unit.
        if suffix_factor is None or (not name and len(suffix) <= 3):
            continue
        if role == "flops" and re.search("flop|day", suffix) and "flops" not in name:
            name.append("flops")
        return " ".join(name), suffix_factor
    return " ".join(parts), 1.0


@functools.lru_cache(maxsize=2**14)
def _rank(header: str, role: str) -> int | None:
    """Returns the place of the first of the role's patterns that the header matches."""
    if len(header) > _LONGEST_HEADER:
        return None
    name, _ = split_unit(header, role)
    if role == "loss" and _NOT_THE_LOSS.search(name):
        return None
    last_part = _last_part(header, role)
    for rank, pattern in enumerate(_PATTERNS[role]):
        if re.fullmatch(pattern.removeprefix("~"), name):
            return rank
        if pattern.startswith("~") and re.fullmatch(pattern[1:], last_part):
            return rank
    is_bare_unit_of_time = role == "seconds" and not name and unit_factor(header, role) is not None
    return len(_PATTERNS[role]) if is_bare_unit_of_time else None


def _last_part(header: str, role: str) -> str:
    *sections, last = _SECTION_SEPARATOR.split(header)
    # `c4_val.tokens` counts the evaluation's tokens, and `eval/runtime` its time.
    return "" if is_about_evaluation(" ".join(sections)) else split_unit(last, role)[0]
