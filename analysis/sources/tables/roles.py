"""Which column plays which role, judged by its header, and in which unit."""

import re
from collections.abc import Sequence

from analysis.sources.names import fold, words
from analysis.sources.tables.numbers import unit_factor

NUMERIC = ("params", "tokens", "flops", "loss", "lr", "seconds")
COMPARED = ("corpus", "tokenizer", "packing", "eval_set", "schedule", "warmup")
ROLES = ("variant", "size", "seed", *NUMERIC, "status", *COMPARED)

_HELD_OUT = "(val|valid|validation|eval|evaluation|test|dev)"
_PARAMS = "(params?|parameters?)"
_COUNT = "(n |num |number of |no of |total |model )?"
# Patterns over a header's words, best first. A leading `~` matches the last part of `a/b` or `a.b` too.
_PATTERNS = {
    "variant": ["variant", "~variant( name)?|(residual )?scheme|residual|method|arm|architecture|arch"],
    "size": ["size", "~size (name|label)|model size|scale"],
    "seed": ["seed", "~(random |rng |init )?seed"],
    "params": [
        _PARAMS,
        "n",
        f"~(active|activated) {_PARAMS}",
        f"~{_COUNT}{_PARAMS}( count)?|nparams",
        f"~(non ?embed(ding)? {_PARAMS}|({_PARAMS}|n) no emb(ed)?)",
    ],
    "tokens": ["tokens", "d", f"~{_COUNT}(train |training )?tokens?( seen| count| trained)?|dataset size"],
    "flops": ["flops?", "c", "~(total |train |training )*(flops?|compute)( budget| flops?)?", "budget"],
    "loss": [
        f"(final |best )?{_HELD_OUT} loss|loss {_HELD_OUT}",
        "(final )?loss|cross entropy|nll",
        f"(.* )?{_HELD_OUT} (.* )?loss",
        ".* loss|loss .*",
        "l",
    ],
    "perplexity": [f"(.* )?{_HELD_OUT} (.* )?(ppl|perplexity)", "(.* )?(ppl|perplexity)( .*)?"],
    "lr": ["lr", "~(peak |max |base )?(lr|learning rate)"],
    "seconds": ["seconds", "(train |training |wall |wall clock |gpu |tpu |device )+(time)?|runtime|duration"],
    "status": ["status|state"],
    "corpus": ["corpus", "dataset( name)?"],
    "tokenizer": ["~tokeni[sz]er"],
    "packing": ["packing"],
    "eval_set": [f"{_HELD_OUT} (set|data|dataset)"],
    "schedule": ["~(lr )?scheduler?"],
    "warmup": ["~warm ?up( share| ratio| fraction| steps)?"],
}
# These may hold variants, or run names, or sizes; the values decide.
MAYBE_VARIANT = re.compile("model( name| type)?|name|run( name)?|group|config|experiment|label|type")


def split_unit(header: str, role: str) -> tuple[str, float]:
    """`Params (M)` gives `params` and 1e6; `total_gflops` gives `total flops` and 1e9."""
    factor = 1.0
    for note in re.findall(r"[(\[]([^)\]]*)[)\]]", header):
        factor *= unit_factor(note, role) or 1.0
    parts = words(re.sub(r"[(\[][^)\]]*[)\]]", " ", header))
    for start in range(len(parts)) if factor == 1 and role != "loss" else ():
        tail = " ".join(parts[start:])
        if (found := unit_factor(tail, role)) and (start or len(tail) > 3):
            is_flops = role == "flops" and re.search("flop|day", tail) and "flops" not in parts[:start]
            return " ".join(parts[:start] + (["flops"] if is_flops else [])), found
    return " ".join(parts), factor


def candidates(headers: Sequence[str], role: str) -> list[str]:
    """The headers that fit `role` best. More than one is a tie."""
    ranks = {header: rank for header in headers if (rank := _rank(header, role)) is not None}
    return [header for header, rank in ranks.items() if rank == min(ranks.values())]


def looks_like(header: str, role: str) -> bool:
    return _rank(header, role) is not None


def find_header(name: str, headers: Sequence[str]) -> str | None:
    for key in (str, fold, lambda text: " ".join(words(text))):
        for header in headers:
            if key(header) == key(name):
                return header
    return None


def _rank(header: str, role: str) -> int | None:
    if len(header) > 200:
        return None
    name = split_unit(header, role)[0]
    *sections, last = re.split(r"[/.](?![^(\[]*[)\]])", header)
    # `c4_val.tokens` counts the evaluation's tokens, and `eval/runtime` its time.
    about_evaluation = re.search(rf"\b{_HELD_OUT}\b", " ".join(words(" ".join(sections))))
    last_name = None if about_evaluation else split_unit(last, role)[0]
    for rank, pattern in enumerate(_PATTERNS[role]):
        if name and re.fullmatch(pattern.lstrip("~"), name):
            return rank
        if pattern.startswith("~") and last_name and re.fullmatch(pattern[1:], last_name):
            return rank
    is_bare_unit = role == "seconds" and not name and unit_factor(header, role)
    return len(_PATTERNS[role]) if is_bare_unit else None
