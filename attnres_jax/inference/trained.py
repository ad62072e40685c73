"""A finished run with its model and weights, ready to be used."""

import dataclasses
import functools
from pathlib import Path
from typing import Self

import jax

from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import Mark, dump_without, validate
from attnres_jax.config import RunConfig
from attnres_jax.data import packing
from attnres_jax.data.corpus import open_corpus
from attnres_jax.data.store import TokenStore
from attnres_jax.nn.params import Weights
from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.records.finished import FinishedRun
from attnres_jax.records.run import Result
from attnres_jax.records.store import Vocabulary
from attnres_jax.training.checkpoints import load_weights
from attnres_jax.training.program import Program


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """A finished run that computes in float32 on this machine, whatever it was trained with."""

    folder: Path
    result: Result
    config: RunConfig

    @classmethod
    def open(cls, folder: Path, devices: int = 1) -> Self:
        """Checks the run's folder, and loads nothing until it is needed.

        Args:
            folder: The folder of a finished run.
            devices: How many devices to split the model over, as the mesh's `tensor` axis.
        """
        run = FinishedRun.open(folder)
        run.check_weights()
        trained_with = validate(RunConfig, run.result.config)
        # What is outside the identity, such as the mesh, suited the machine that trained the run.
        values = dump_without(trained_with, Mark.OUTSIDE_IDENTITY)
        values["size"] = trained_with.size
        values["model"] |= {"dtype": "float32", "remat": False}
        values["mesh"] = {"tensor": devices}
        return cls(folder, run.result, validate(RunConfig, values))

    @property
    def vocabulary(self) -> Vocabulary:
        """The vocabulary of the corpus that the run was trained on."""
        return self.result.vocabulary

    @functools.cached_property
    def program(self) -> Program:
        """The run's model on this machine's devices."""
        wanted = self.config.mesh.tensor
        devices = jax.devices()
        if wanted > len(devices):
            raise UserError(f"{wanted} devices were asked for, but there are {len(devices)}.")
        vocab_size = self.config.model.vocab_size or self.vocabulary.size
        return Program(self.config, vocab_size, make_mesh({"tensor": wanted}, devices[:wanted]))

    @functools.cached_property
    def weights(self) -> Weights:
        """The weights after the last step."""
        try:
            return load_weights(self.folder, self.program.abstract_state.weights)
        except (ValueError, FileNotFoundError) as error:
            cause = str(error).splitlines()[0][:200]
            raise UserError(f"The checkpoint of {self.folder} is damaged: {cause}") from None

    def corpus(self) -> TokenStore:
        """Opens the run's corpus, and checks that it still gives the validation set that the run used."""
        store = open_corpus(self.config.data.corpus)
        if packing.fingerprints(store, self.config.data)["eval_set"] != self.result.fingerprints["eval_set"]:
            raise UserError(f"The corpus {self.config.data.corpus} is no longer the one that {self.folder} used.")
        return store
