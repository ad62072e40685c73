"""Importing and exporting, against transformers itself where `make test-slow` could give that an environment."""

import json
import os
import shutil
import subprocess

import jax
import numpy as np
import pytest
import safetensors.numpy
from scipy.special import log_softmax

import attnres_jax
from attnres_jax.base.errors import UserError
from attnres_jax.inference import evaluation, export, hugging_face
from attnres_jax.inference.importing import RUN_FILE, import_model
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.nn.params import bind, initialize
from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.residuals.stack import DepthLoop
from attnres_jax.training.loop import train
from attnres_jax.training.program import Program
from attnres_jax.training.starting import starting_weights
from sweeps.folders import run_files
from sweeps.folders.study_status import read_progress
from sweeps.planning.layering import Document, merge, nest, read_document
from sweeps.planning.runs import load_run
from tests.attnres_jax.training import runs
from tests.support.helpers import MICRO, ROOT, SAMPLES, attnres, make_config, make_model, read_json
from tests.support.schemes import INKLING_2

TORCH = ROOT / ".venv/torch/bin/python"
needs_transformers = pytest.mark.skipif(not TORCH.exists(), reason="needs the environment of `make test-slow`")
TEXT = "def café(x): return x + 1  # Naïve"
TRAINED = {
    "prenorm": {"model.mixers": ["window", "attention"], "model.sliding_window": 5},
    "attnres_block": {"residual": {"scheme": "block", "sublayers_per_block": 3}, "model.tie_embeddings": True},
    "attnres_full": {
        "residual": {"scheme": "full", "value_norm": True, "score_scale": True, "key_share": 0.5},
        "model.qk_norm": True,
    },
}


def exported(run_folder, out):
    export.export_for_transformers(TrainedRun.open(run_folder), out)
    return out


def train_and_ask_transformers(folder):
    import huggingface_hub

    for name, settings in TRAINED.items():
        shape = {"model": {"blocks": 2, "width": 16, "heads": 2}, "data": {"context": 48}, "train": {"steps": 30}}
        run = load_run(Document(name, merge(MICRO, shape, nest(settings)), SAMPLES), [f"data.corpus={SAMPLES}/store"])
        run_folder = folder / "runs" / name
        run_files.announce(run, run_folder)
        measured = train(run.config, run.store, run.account, run.identity, run_folder, lambda step: False)
        run_files.write_result(run, run_folder, measured)
        exported(run_folder, folder / name)
    smol = huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "*.safetensors"])
    (folder / "smol").symlink_to(smol)
    (folder / "text.txt").write_text(TEXT)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(folder / "modules"), "PYTHONPATH": ""}
    command = [TORCH, "-P", ROOT / "tests/support/in_transformers.py", folder]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def theirs(shared_folder):
    return shared_folder("transformers", train_and_ask_transformers)


def assert_same_logits(model, folder, name, tolerance):
    found = read_json(folder / f"{name}.json")
    np.testing.assert_allclose(model.logits(found["tokens"]), np.load(folder / f"{name}.npy"), rtol=0, atol=tolerance)
    return found


@pytest.mark.slow
@needs_transformers
@pytest.mark.parametrize("name", TRAINED)
def test_an_export_gives_our_logits_in_transformers_and_comes_back(theirs, name, tmp_path):
    model = attnres_jax.load(theirs / "runs" / name)
    found = assert_same_logits(model, theirs, name, 1e-4)
    assert found["tokens"] == model.encode(TEXT)
    assert found["class"] == ("MinistralForCausalLM" if name == "prenorm" else "AttnResForCausalLM")
    assert model.logits(found["generated"])[3:-1].argmax(axis=-1).tolist() == found["generated"][4:]  # By their cache.

    import_model(str(theirs / name), tmp_path)
    assert_same_logits(attnres_jax.load(tmp_path), theirs, name, 1e-4)


@pytest.mark.slow
@needs_transformers
@pytest.mark.parametrize("name", ["qwen3", "llama", "mistral"])
def test_an_import_gives_the_logits_of_transformers(theirs, name, tmp_path):
    import_model(str(theirs / name), tmp_path)
    assert_same_logits(attnres_jax.load(tmp_path), theirs, name, 1e-4)


@pytest.mark.slow
@needs_transformers
def test_smollm2_gives_the_logits_of_transformers_and_goes_on_as_block(theirs, tmp_path):
    attnres("import", "HuggingFaceTB/SmolLM2-135M", "--out", tmp_path / "smol", "--context=16")
    model = attnres_jax.load(tmp_path / "smol")
    tokens = assert_same_logits(model, theirs, "smol", 1e-3)["tokens"]
    assert tokens == model.encode(TEXT)

    document = read_document(str(tmp_path / "smol" / RUN_FILE), [])
    config = load_run(document, ["variant=block", "data.corpus=none"], need_corpus=False).config
    program = Program(config, 49_152, make_mesh({}, jax.devices()[:1]))
    as_block = jax.jit(lambda weights: bind(program.model, weights)(np.array([tokens])))(starting_weights(program))

    def loss(logits):
        return -log_softmax(np.float64(logits), axis=-1)[np.arange(len(tokens) - 1), tokens[1:]].mean()

    assert loss(as_block[0]) == pytest.approx(loss(np.load(theirs / "smol.npy")), abs=1e-3)


@pytest.mark.slow
@needs_transformers
def test_inkling_2s_depth_attention_is_that_of_transformers(theirs):
    saved = np.load(theirs / "inkling2.npz")
    config = make_config({"residual": {"scheme": "block", "sublayers_per_block": 4, **INKLING_2}})
    scheme = initialize(make_model(config).residual, seed=0)
    scheme.split_sites = (5,)  # A site inside the second block, which reads three sources.
    scheme.queries[...] = scheme.queries[...].at[np.array(scheme.rows_of(5))].set(saved["queries"])
    embedding, first_block, partial_sum = np.moveaxis(saved["sources"], -2, 0)
    loop = DepthLoop(scheme, None, remat=False)
    loop.seal(0, embedding)
    loop.seal(4, first_block)

    inputs, _ = scheme.read(5, partial_sum, loop.sources(5))

    np.testing.assert_allclose(np.stack(inputs), scheme.norms[0](saved["mixes"]), atol=1e-5)


@pytest.fixture
def llama(sample_study, tmp_path):
    [run] = sample_study.glob("runs/long-prenorm-*")
    return run, exported(run, tmp_path / "llama")


@pytest.mark.parametrize("write", [export.export, export.export_for_transformers])
def test_our_own_export_comes_back_as_a_run_that_can_move_and_be_used(sample_run, write, tmp_path):
    write(TrainedRun.open(sample_run), tmp_path / "export")
    import_model(str(tmp_path / "export"), tmp_path / "imported", corpus=str(SAMPLES / "store"))
    moved = shutil.move(tmp_path / "imported", tmp_path / "moved")

    original, imported = attnres_jax.load(sample_run), attnres_jax.load(moved)
    jax.tree.map(np.testing.assert_array_equal, imported.weights, original.weights)
    assert imported.generate("def", max_new_tokens=3) == original.generate("def", max_new_tokens=3)
    assert 0 < evaluation.evaluate([TrainedRun.open(moved)]).runs[str(moved)].bits_per_byte < 8
    child = load_run(read_document(str(moved / RUN_FILE), []), [f"data.corpus={SAMPLES}/store"])
    assert child.defining_settings["train.init_from"] == read_json(moved / "result.json")["identity"]
    assert read_progress(moved).share_done == 1


@pytest.mark.slow
def test_the_export_of_a_run_with_an_optimizer_of_its_own_needs_no_plugin(tmp_path):
    lion = {"plugins": [str(ROOT / "examples/lion_optimizer.py")], "optimizer.name": "lion", "optimizer.lr": 1e-3}
    runs.train(tmp_path / "run", lion)
    assert export.export(TrainedRun.open(tmp_path / "run"), tmp_path / "export").plugins == []
    import_model(str(tmp_path / "export"), tmp_path / "imported")
    weights = [attnres_jax.load(tmp_path / name).weights for name in ("run", "imported")]
    jax.tree.map(np.testing.assert_array_equal, *weights)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_bias": True}, "biases in its attention"),
        ({"model_type": "qwen2"}, "its model_type is 'qwen2'"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "rotary scaling is 'yarn'"),
        ({"partial_rotary_factor": 0.5}, "only a part of each head"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"auto_map": {"AutoModel": "evil.Model"}}, "code of its own"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"intermediate_size": 16}, r"has the shape .* but its config.json implies"),
        ({"num_hidden_layers": 2}, "lacks the weight 'model.layers.1"),
        ({"tie_word_embeddings": True}, "'lm_head.weight' differs"),
        ({"hidden_size": None}, "width"),
    ],
)
def test_a_feature_that_we_do_not_compute_is_named_and_nothing_is_written(llama, tmp_path, changes, message):
    _, source = llama
    (source / "config.json").write_text(json.dumps(read_json(source / "config.json") | changes))
    with pytest.raises(UserError, match=message):
        import_model(str(source), tmp_path / "run")
    assert not list((tmp_path / "run").iterdir())


def test_files_that_do_not_fit_are_named(llama, tmp_path):
    run, source = llama
    file = source / "model.safetensors"
    weights = safetensors.numpy.load_file(file)

    def refused(message, out=tmp_path / "run"):
        with pytest.raises(UserError, match=message):
            import_model(str(source), out)

    refused("is not empty", out=run)
    safetensors.numpy.save_file(weights | {"model.layers.0.self_attn.q_proj.bias": np.zeros(8, np.float32)}, file)
    refused("has the weight 'model.layers.0.self_attn.q_proj.bias'")
    file.write_bytes(file.read_bytes()[:-9])
    refused("model.safetensors is damaged")
    file.rename(source / "pytorch_model.bin")
    refused("Only safetensors are read")


@pytest.mark.parametrize(
    ("settings", "obstacle"),
    [
        ({"model.mixers": ["mla"]}, "the sublayer mla"),
        ({"model.attention_gate": True}, "model.attention_gate"),
        ({"model.activation": "relu2"}, "the activation relu2"),
        ({"variant": "mhc"}, "the scheme mhc"),
        ({"variant": "block", "residual.split_queries": True}, "a subclass, an ablation or the split queries"),
    ],
)
def test_a_model_that_the_layout_cannot_hold_is_refused(settings, obstacle):
    config = make_config(settings)
    with pytest.raises(UserError, match=f"cannot hold {obstacle}"):
        hugging_face.config_from(config, make_model(config), separator=0)
