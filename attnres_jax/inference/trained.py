"""A finished run, loaded from its folder."""

import dataclasses
import functools
from pathlib import Path
from typing import Self

import jax

from attnres_jax import records
from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import validate
from attnres_jax.config import RunConfig
from attnres_jax.data import packing
from attnres_jax.data.corpus import open_corpus
from attnres_jax.data.store import TokenStore, Vocabulary
from attnres_jax.nn.params import Weights
from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.training.checkpoints import load_weights
from attnres_jax.training.program import Program


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """It computes in float32 on one device, whatever it was trained with."""

    folder: Path
    result: records.Record
    config: RunConfig

    @classmethod
    def open(cls, folder: Path, devices: int = 1) -> Self:
        """Checks the folder, and loads nothing yet. Several devices form a `tensor` axis."""
        if (folder / records.STUDY).exists():
            raise UserError(f"{folder} is a study. Name its runs: {folder / records.RUNS}/*")
        if records.read(folder / records.RUN) is None:
            raise UserError(f"{folder} is not a run's folder: it has no {records.RUN}.")
        result, step = records.read(folder / records.RESULT), records.last_checkpoint(folder)
        if result is None:
            where = "has no checkpoint yet" if step is None else f"has its last checkpoint at step {step}"
            raise UserError(f"{folder} is unfinished, and {where}. Resume it first.")
        if result["status"] != "finished":
            raise UserError(f"{folder} has no final checkpoint: the run {result['status']}.")
        if step != result["steps"]:
            raise UserError(f"The final checkpoint of {folder}, step {result['steps']}, is missing or incomplete.")
        stored = result["config"]
        model = {**stored["model"], "dtype": "float32", "remat": False, "depth_backend": "auto"}
        return cls(
            folder, result, validate(RunConfig, {**stored, "model": model, "mesh": {"tensor": devices}, "pipeline": {}})
        )

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(**self.result["vocabulary"])

    @functools.cached_property
    def program(self) -> Program:
        vocab_size = self.config.model.vocab_size or self.vocabulary.size
        devices, count = jax.devices(), self.config.mesh.tensor
        if count > len(devices):
            raise UserError(f"{count} devices were asked for, but there are {len(devices)}.")
        return Program(self.config, vocab_size, make_mesh({"tensor": count}, devices[:count]))

    @functools.cached_property
    def weights(self) -> Weights:
        try:
            return load_weights(self.folder, self.program.abstract_state.weights)
        except (ValueError, FileNotFoundError) as error:
            raise UserError(f"The checkpoint of {self.folder} is damaged: {str(error).splitlines()[0][:200]}") from None

    def corpus(self) -> TokenStore:
        store = open_corpus(self.config.data.corpus)
        if packing.fingerprints(store, self.config.data)["eval_set"] != self.result["fingerprints"]["eval_set"]:
            raise UserError(f"The corpus {self.config.data.corpus} is no longer the one that {self.folder} used.")
        return store
