import re

import pytest

from attnres_jax.base.errors import UserError
from sweeps.planning import study_limits as limits
from sweeps.planning.layering import parse_document, read_document
from sweeps.planning.study import load_study
from sweeps.planning.yaml_files import parse_yaml
from tests.support.helpers import ROOT

STUDY = "base: {model: {blocks: 1, width: 8, heads: 1}, train: {steps: 5}}\nsizes: [a]\nvariants: [prenorm]\n"


def names(count):
    return "[" + ",".join(f"n{number}" for number in range(count)) + "]"


def numbers(count):
    return str(list(range(1, count + 1)))


def aliases(first, link, levels):
    """Each level holds what `link` makes of the one before."""
    lines = [f"  - &a{level + 1} {link(f'*a{level}')}" for level in range(levels)]
    return "\n".join([f"{STUDY}description:", f"  - &a0 {first}", *lines])


PAST_A_LIMIT = {
    "cycle": ("base: &b {model: *b}", [], "holds an alias of itself"),
    "lists": (aliases("x", lambda alias: f"[{', '.join([alias] * 10)}]", 9), [], "50,000 values"),
    "merges": (aliases("{x: 1}", lambda alias: f"{{<<: [{alias}, {alias}]}}", 14), [], "50,000 values"),
    "texts": (aliases("x" * 2000, lambda alias: f"[{', '.join([alias] * 10)}]", 3), [], "1,048,576 characters"),
    "chain": (aliases("x", lambda alias: f"[{alias}]", 40), [], "32 levels"),
    "brackets": ("description: " + "[" * 1000 + "]" * 1000, [], "32 levels"),
    "dots": (STUDY, ["a." * 2000 + "a=1"], "32 levels"),
    "seeds": (STUDY, [f"seeds={numbers(1001)}"], "1,001 seeds"),
    "runs": (STUDY, [f"variants={names(200)}", f"budgets={numbers(100)}", f"seeds={numbers(100)}"], "2,000,000 runs"),
    "cells": (STUDY, [f"variants={names(100)}", f"horizons={numbers(21)}"], "2,100 combinations"),
    "trials": (STUDY, [f"tuning={{protocol: equal, lrs: {numbers(100)}, seeds: {numbers(201)}}}"], "20,100 trials"),
    "blocks": (STUDY, ["model.blocks=1e9"], "1,000,000,000 model.blocks"),
    "length": (STUDY, ["train.tokens_per_param=1e308"], "limit of 1e+30 FLOPs"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_past_a_limit_the_message_names_it(name):
    text, assignments, message = PAST_A_LIMIT[name]
    with pytest.raises(UserError, match=re.escape(message)):
        load_study(parse_document(text.encode(), "study", ROOT), assignments)


def test_a_huge_file_is_refused_without_being_read(tmp_path):
    path = tmp_path / "study.yaml"
    with path.open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(UserError, match="larger than the limit"):
        read_document(str(path), ["studies"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_values_are_read_as_people_mean_them_however_the_file_is_saved(encoding, line_end):
    lines = ["off: [3e-3, 38.7e9, 010, 1_000, 1:30]", "1.50: [off, 'off', Yes, 2026-03-01, größe]", ""]
    found = parse_yaml(line_end.join(lines).encode(encoding), "text")
    assert found == {"off": [0.003, 38.7e9, 10, 1000, "1:30"], "1.50": [False, "off", True, "2026-03-01", "größe"]}


def test_names_without_settings_may_stand_in_braces():
    assert parse_yaml("{prenorm:, full, block:}", "text") == dict.fromkeys(["prenorm", "full", "block"])


def test_a_doubled_key_is_refused_beside_a_merge_too():
    with pytest.raises(UserError, match="line 2: duplicate key 'b'"):
        parse_yaml("a: &a {x: 1}\nc: {<<: *a, b: 3, b: 4}", "text")


def test_aliases_merges_and_nesting_within_the_limits_still_work():
    found = parse_yaml("a: &a {1: x, b: 2}\nc: {<<: *a, b: 3}\nd: {<<: {4: y}}", "text")
    assert found == {"a": {"1": "x", "b": 2}, "c": {"1": "x", "b": 3}, "d": {"4": "y"}}
    deepest = "[" * limits.MAX_NESTING + "]" * limits.MAX_NESTING
    assert str(parse_yaml(deepest, "text")) == deepest
