"""Describes what the product offers to programs, so that a test can hold every later version to a release.

It needs no internal module, and therefore runs unchanged against any release. This records the samples:

    python -m tests.support.interface FOLDER
"""

import importlib
import inspect
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import typer
import yaml

STORE = Path(__file__).parent.parent / "samples/format_1/store"
# Plugins subclass the built-in schemes and their settings from these modules.
SCHEME_MODULES = ("attnres", "denseformer", "hyper", "mrla", "scheme", "single_state")
SCHEMES = [
    *("prenorm", "block", "full", "postnorm", "deepnorm", "rezero", "layerscale"),
    *("highway", "denseformer", "hc", "mhc", "mhc_lite", "mrla"),
]
KIMI_LINEAR = {
    "backbone": "kimi_linear",
    "head_dim": 4,
    "mlp_width": 8,
    "kimi": {"experts": 4, "active_experts": 2, "chunk": 8},
}
EVERY_SCHEME = {
    "base": {
        "model": {"blocks": 2, "width": 8, "heads": 2},
        "data": {"corpus": str(STORE), "context": 16},
        "train": {"batch": 4, "steps": 4},
        "optimizer": {"lr": 0.03},
        "logging": {"every": 1},
    },
    "sizes": {"dense": {}, "kimi_linear": {"model": KIMI_LINEAR, "optimizer": {"name": "muon"}}},
    "variants": SCHEMES,
    "report": "ablation",
}
TUNED = {
    "name": "tuned",
    "base": {"model": {"blocks": 1, "width": 8, "heads": 1}, "data": {"corpus": "store", "context": 16}},
    "sizes": {name: {"train": {"steps": steps, "batch": 4}} for name, steps in (("s", 10), ("m", 30), ("l", 90))},
    "variants": ["prenorm", "block"],
    "seeds": [0, 1],
    "tuning": {"protocol": "baseline", "lrs": [0.01, 0.03, 0.09], "sizes": ["s", "m"], "max_extensions": 0},
}
BENCH_SHAPE = [f"--set={one}" for one in ("model.blocks=1", "model.width=8", "model.heads=1", "data.context=8")]


def signature(function):
    """Each parameter's name, kind and default. Annotations are left out, as no call depends on them."""
    return [
        [parameter.name, parameter.kind.name, None if parameter.default is parameter.empty else repr(parameter.default)]
        for parameter in inspect.signature(function).parameters.values()
    ]


def is_ours(thing):
    return thing.__module__.split(".")[0] in ("attnres_jax", "analysis")


def members(cls):
    """The signatures of the methods that our own code gives a class. Other members have None."""
    found = {}
    for base in filter(is_ours, cls.__mro__):
        for name in vars(base):
            is_public = not name.startswith(("_", "model_")) or name in ("__init__", "__call__")
            if is_public:
                member = getattr(cls, name)
                found[name] = signature(member) if inspect.isroutine(member) else None
    return found


def python_names():
    """The exported names, and the classes that plugins build on, by their dotted paths."""
    things = {}
    for package in ("attnres_jax", "analysis"):
        module = importlib.import_module(package)
        things |= {f"{package}.{name}": getattr(module, name) for name in module.__all__}
    for file in SCHEME_MODULES:
        module = importlib.import_module(f"attnres_jax.residuals.{file}")
        for name, cls in inspect.getmembers(module, inspect.isclass):
            if cls.__module__ == module.__name__ and not name.startswith("_"):
                things[f"{module.__name__}.{name}"] = cls
    return {name: describe(thing) for name, thing in things.items()}


def describe(thing):
    return members(thing) if inspect.isclass(thing) else {"()": signature(thing)}


def commands():
    """Each command's options by flag, and its arguments by position."""
    from sweeps.cli import app

    found = {}

    def visit(command, words):
        for name, subcommand in getattr(command, "commands", {}).items():
            visit(subcommand, [*words, name])
        parameters = {}
        for position, parameter in enumerate(command.params):
            facts = {"required": parameter.required, "default": parameter.default}
            if parameter.param_type_name == "argument":
                parameters[f"argument {position}"] = facts | {"many": parameter.nargs == -1}
            else:
                facts |= {"many": parameter.multiple, "is_flag": parameter.is_flag}
                parameters |= dict.fromkeys(parameter.opts, facts)
        found[" ".join(words)] = parameters

    visit(typer.main.get_command(app), ["attnres"])
    return found


def key_paths(value, prefix=""):
    """The dotted path of every key in a JSON value. The entries of a list share the path `[]`."""
    paths = set()
    if isinstance(value, dict):
        for key, item in value.items():
            paths |= {prefix + key} | key_paths(item, f"{prefix}{key}.")
    elif isinstance(value, list):
        for item in value:
            paths |= key_paths(item, f"{prefix}[].")
    return paths


def attnres(folder, *arguments):
    command = [sys.executable, "-P", "-m", "sweeps", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def target_keys(folder):
    """The keys of what the commands print when they compile for a TPU, which needs libtpu."""
    printed = {
        "plan target": ["plan", "tiny", "--target=v4-8", "--set=model.blocks=2", "--set=mesh.stage=2"],
        "bench target": ["bench", "mixing", *BENCH_SHAPE, "--set=model.width=128", "--target=v5e-4"],
    }
    found = {name: json.loads(attnres(folder, *arguments, "--json")) for name, arguments in printed.items()}
    return {name: sorted(key_paths(value)) for name, value in found.items()}


def json_keys(folder):
    """The keys of all else that the commands print and store, from a small tuned study that is trained in `folder`."""
    for number in range(40):
        (folder / "texts").mkdir(exist_ok=True)
        (folder / f"texts/{number}.txt").write_text(f"{number} bottles of beer on the wall. " * 12)
    (folder / "tuned.yaml").write_text(yaml.safe_dump(TUNED, sort_keys=False))
    attnres(folder, "prepare", "texts", "--out=store", "--validation-share=0.2")
    attnres(folder, "sweep", "tuned.yaml", "--out=tuned")
    (run,) = folder.glob("tuned/runs/l-block-seed0-*")
    printed = {
        "evaluate": ["evaluate", run],
        "fit": ["fit", "tuned"],
        "fit floor": ["fit", "paper", "--form=floor"],
        "plan": ["plan", "tuned.yaml"],
        "status": ["status", "tuned"],
        "inspect": ["inspect", run, "--tokens=64"],
        "collapse": ["collapse", "--seeds=1", "--layers=2", "--variant=block"],
        "generate": ["generate", run, "--max-new-tokens=2"],
        "bench mixing": ["bench", "mixing", *BENCH_SHAPE, "--variant=full", "--repeats=1", "--sublayers=2"],
        "bench decode": ["bench", "decode", *BENCH_SHAPE, "--variant=full", "--repeats=1", "--batch=1"],
        "bench sweep": ["bench", "sweep", "smoke", "--set=sizes=[1x8]", "--set=variants=[prenorm]", "--repeats=1"],
    }
    found = {name: json.loads(attnres(folder, *arguments, "--json")) for name, arguments in printed.items()}
    found["evaluate"] = {"runs": list(found["evaluate"]["runs"].values())}  # Its keys are this machine's paths.
    stored = [folder / "store/store.json", folder / "store/prepare.json", folder / "tuned/study.json"]
    stored += [folder / "tuned/report/fit.json", run / "run.json", run / "result.json", run / "scores.json"]
    found |= {path.name: json.loads(path.read_text()) for path in stored}
    found["metrics.jsonl"] = read_lines(run / "metrics.jsonl")
    keys = {name: sorted(key_paths(value)) for name, value in found.items()}
    for table in sorted([*folder.glob("tuned/*.csv"), *folder.glob("tuned/report/*.csv")]):
        keys[table.name] = table.read_text().splitlines()[0].split(",")
    return keys


def first_losses(folder, size, schemes=SCHEMES):
    """The identity, the training losses and the validation loss of a short run of each scheme."""
    (folder / "every_scheme.yaml").write_text(yaml.safe_dump(EVERY_SCHEME | {"variants": schemes}, sort_keys=False))
    attnres(folder, "sweep", "every_scheme.yaml", f"--out={size}", f"--set=sizes=[{size}]")
    found = {}
    for run in sorted(folder.glob(f"{size}/runs/*")):
        result = json.loads((run / "result.json").read_text())
        losses = [line["loss"] for line in read_lines(run / "metrics.jsonl") if "loss" in line]
        found[result["variant"]] = {"identity": result["identity"], "losses": [*losses, result["val_loss"]]}
    return found


def record(destination):
    """Writes the three samples of a release into `destination`."""
    with tempfile.TemporaryDirectory() as scratch:
        samples = {
            "interface": {"python": python_names(), "commands": commands()},
            "first_losses": {size: first_losses(Path(scratch), size) for size in EVERY_SCHEME["sizes"]},
            "json_keys": json_keys(Path(scratch)) | target_keys(Path(scratch)),
        }
    for name, sample in samples.items():
        (destination / f"{name}.json").write_text(json.dumps(sample, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
