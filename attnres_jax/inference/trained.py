"""A stored run with its model and the weights of one checkpoint, ready to be used."""

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Self

import jax

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import Mark, dump_without, validate
from attnres_jax.config import STDLIB, MeshConfig, ModelConfig, RunConfig
from attnres_jax.data.corpus import open_corpus_of_run, open_stdlib, open_validation_set
from attnres_jax.data.mixture import Corpus
from attnres_jax.data.tokenizers import TOKENIZER_FILE
from attnres_jax.model.accounting import account
from attnres_jax.nn.params import Weights, any_role
from attnres_jax.parallel import hardware
from attnres_jax.parallel.mesh import make_mesh, mesh_shape
from attnres_jax.records.checkpoints import kept_steps
from attnres_jax.records.finished import FinishedRun, read_header
from attnres_jax.records.plugins import stored_settings
from attnres_jax.records.run import Result, RunHeader
from attnres_jax.records.store import Vocabulary
from attnres_jax.residuals import registry
from attnres_jax.training.checkpoints import load_weights
from attnres_jax.training.fingerprint import check_same_model
from attnres_jax.training.layout import lay_out
from attnres_jax.training.program import Program

_TOKENS_PER_DEVICE = 8192


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """A stored run that computes in float32 on this machine, whatever it was trained with."""

    folder: Path

    header: RunHeader
    """The run's result, or for a run that has not ended its announcement."""

    config: RunConfig

    step: int
    """The step of the checkpoint that `weights` are from."""

    trained_model: ModelConfig
    """`config.model`, with the dtype that the run was trained in."""

    @classmethod
    def open(cls, folder: Path, devices: int = 1, *, step: int | None = None, trust_plugins: bool = False) -> Self:
        """Checks the run's folder, and loads no weights until they are needed.

        Args:
            folder: The run's folder.
            devices: How many devices to split the model over, as the mesh's `tensor` axis.
            step: The step of a kept checkpoint. Without it the run must have finished, and its last step is taken.
            trust_plugins: Whether the plugin code that the folder holds may be run. See records/plugins.py.
        """
        header: RunHeader
        if step is None:
            run = FinishedRun.open(folder)
            run.check_weights()
            header = run.result
            step = header.steps
        else:
            header = read_header(folder)
            _check_kept(folder, step)

        trained_with = RunConfig.from_record(stored_settings(folder, header, trust_plugins))
        # What is outside the identity, such as the mesh, suited the machine that trained the run.
        values = dump_without(trained_with, Mark.OUTSIDE_IDENTITY)
        values["size"] = trained_with.size
        trained_model = validate(ModelConfig, values["model"])
        values["model"] |= {"dtype": "float32", "remat": False}
        values["mesh"] = {"tensor": devices}
        return cls(folder, header, validate(RunConfig, values), step, trained_model)

    @property
    def result(self) -> Result:
        """How the run ended. It describes `weights` only if they are the final ones, and is refused otherwise."""
        if not isinstance(self.header, Result) or self.step != self.header.steps:
            raise UserError(f"Step {self.step} of {self.folder} is not the end of a finished run.")
        return self.header

    @property
    def vocabulary(self) -> Vocabulary:
        """The vocabulary of the corpus that the run was trained on."""
        vocabulary = self.header.vocabulary
        if self.is_imported and (self.folder / TOKENIZER_FILE).exists():  # The folder may have moved.
            return vocabulary.model_copy(update={"name": str((self.folder / TOKENIZER_FILE).absolute())})
        return vocabulary

    @property
    def is_imported(self) -> bool:
        return isinstance(self.header, Result) and self.header.imported_from is not None

    @functools.cached_property
    def program(self) -> Program:
        """The run's model on this machine's devices."""
        wanted = self.config.mesh.tensor
        devices = jax.devices()
        if wanted > len(devices):
            raise UserError(f"{wanted} devices were asked for, but there are {len(devices)}.")
        with self._its_code():
            mesh = make_mesh({"tensor": wanted}, devices[:wanted])
            return Program(self.config, self._vocab_size, mesh, self.vocabulary.separator)

    @functools.cached_property
    def weights(self) -> Weights:
        return self._weights_for(self.program)

    @functools.cached_property
    def as_trained(self) -> tuple[Program, Weights]:
        """The model in its training's dtype and on all devices, so that its losses compare with those of then."""
        # No loss depends on the batch. This one suits the devices, as that of the training need not.
        rows = min(self.config.train.batch, ceil_div(_TOKENS_PER_DEVICE, self.config.data.context)) * jax.device_count()
        train = self.config.train.model_copy(update={"batch": rows})
        config = self.config.model_copy(update={"model": self.trained_model, "mesh": MeshConfig(), "train": train})
        with self._its_code():
            config = lay_out(config, account(config, self._vocab_size), jax.device_count(), hardware.device_memory())
            mesh = make_mesh(mesh_shape(config, jax.device_count()), jax.devices())
            program = Program(config, self._vocab_size, mesh, self.vocabulary.separator)
        return program, self._weights_for(program)

    def corpus(self) -> Corpus:
        """Opens the run's corpus, and checks that it still gives the validation set that the run used.

        An imported model has seen no corpus of ours. It is given the held-out text that its import named.
        """
        if self.is_imported:
            corpus = self.config.data.corpus
            return open_stdlib(self.vocabulary) if corpus == STDLIB else open_validation_set(corpus, self.vocabulary)
        store = open_corpus_of_run(self.config.data, self.header.fingerprints)
        if store is None:
            raise UserError(
                f"The corpus {' + '.join(self.config.data.weights)} is no longer the one that {self.folder} used."
            )
        return store

    @property
    def _vocab_size(self) -> int:
        return self.config.model.vocab_size or self.vocabulary.size

    def _its_code(self) -> contextlib.AbstractContextManager[None]:
        registry.activate(self.config.active_plugins)
        return any_role()

    def _weights_for(self, program: Program) -> Weights:
        check_same_model(self.config, self.folder)
        return load_weights(self.folder, program.abstract_state.weights, self.step)


def _check_kept(folder: Path, step: int) -> None:
    kept = kept_steps(folder)
    if step not in kept:
        others = f"It keeps {', '.join(map(str, kept))}." if kept else "It keeps none."
        raise UserError(f"{folder} has no checkpoint of step {step!r}. {others}")
