"""`train.init_from`: the finished run whose weights another run starts from."""

from pathlib import Path
from typing import NamedTuple

from attnres_jax import records
from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import validate
from attnres_jax.config import ModelConfig, RunConfig

# These may change between the two runs: the weights keep their meaning.
_MAY_DIFFER = {"dtype", "remat", "rope_base", "embedding_scale"}


class Parent(NamedTuple):
    folder: Path
    result: records.Record

    @property
    def identity(self) -> str:
        return self.result["identity"]


def find_parent(config: RunConfig) -> Parent | None:
    """In a study's folder, it is the run of the same size, variant and seed."""
    if config.train.init_from is None:
        return None
    folder = records.locate(config.train.init_from)
    if study := records.read(folder / records.STUDY):
        wanted = (config.size_name, config.variant, config.seed)
        names = [run["folder"] for run in study["runs"] if (run["size"], run["variant"], run["seed"]) == wanted]
        if not any(names):
            raise UserError("train.init_from: {} has no run of size {}, variant {}, seed {}.".format(folder, *wanted))
        folder = folder / records.RUNS / names[0]
    result = records.read(folder / records.RESULT)
    if result is None or result["status"] != "finished":
        raise UserError(f"train.init_from: {folder} holds no finished run.")
    return Parent(folder, result)


def check_parent(config: RunConfig, tokenizer: str) -> None:
    parent = find_parent(config)
    if parent is None:
        return
    if records.last_checkpoint(parent.folder) != parent.result["steps"]:
        raise UserError(f"train.init_from: the final checkpoint of {parent.folder} is missing.")
    stored = parent.result["config"]
    residual = {"scheme": stored["variant"], **stored["residual"]}
    theirs = {
        **validate(ModelConfig, stored["model"]).model_dump(exclude=_MAY_DIFFER),
        "tokenizer": parent.result["fingerprints"]["tokenizer"],
        "scheme": residual.pop("scheme"),
    }
    ours = {**config.model.model_dump(exclude=_MAY_DIFFER), "tokenizer": tokenizer, "scheme": config.scheme}
    if theirs["scheme"] == ours["scheme"]:
        theirs |= validate(type(config.scheme_settings), residual).model_dump()
        ours |= config.scheme_settings.model_dump()
    for key in (key for key in ours if ours[key] != theirs[key]):
        raise UserError(f"train.init_from: {key} is {ours[key]} here, but {theirs[key]} in {parent.folder}.")
