import base64
import shutil

import pytest
import yaml

from attnres_jax.base.errors import UserError
from tests.support.helpers import ROOT
from tests.sweeps.launchers.support import AWKWARD, attnres, stand_in, study_file

EVERY_OPTION = ["--service-account=me", "--node-selector=a.io/pool=b", "--volume=data=/data", "--env=A=$(B)"]


def manifests(study, *options):
    shown = attnres("launch", "jobset", study, "--out=gs://b/out", "--image=mine:1", "--dry-run", *options).stdout
    return list(yaml.safe_load_all(shown))


def job_and_container(job_set):
    job = job_set["spec"]["replicatedJobs"][0]["template"]["spec"]
    return job, job["template"]["spec"]["containers"][0]


@pytest.mark.slow
@pytest.mark.parametrize("hardware", [[], ["--tpu=v5p-64"], ["--gpus=8", "--nodes=2"]])
def test_the_manifest_follows_jobsets_published_schema(tmp_path, hardware):
    """Kubeflow generates these models from JobSet's OpenAPI schema. They drop a key that the schema lacks."""
    from kubeflow_trainer_api.models import JobsetV1alpha2JobSet

    _, job_set = manifests(study_file(tmp_path), *hardware, *EVERY_OPTION)
    assert JobsetV1alpha2JobSet.from_dict(job_set).to_dict() == job_set
    job_set["spec"]["failurePolicy"]["maxRestart"] = 1
    assert JobsetV1alpha2JobSet.from_dict(job_set).to_dict() != job_set


@pytest.mark.parametrize(
    ("tpu", "hosts", "chips", "topology"),
    [("v5p-64", 8, 4, "2x4x4"), ("v5p-8", 1, 4, "2x2x1"), ("v5e-8", 1, 8, "2x4"), ("v6e-16", 4, 4, "4x4")],
)
def test_each_worker_is_a_slice_with_a_coordinator_of_its_own(tpu, hosts, chips, topology):
    job_sets = manifests("smoke", f"--tpu={tpu}", "--workers=2", "--name=mine")
    assert [job_set["metadata"]["name"] for job_set in job_sets] == ["mine-0", "mine-1"]
    job, container = job_and_container(job_sets[1])
    assert (job["parallelism"], container["resources"]["limits"]) == (hosts, {"google.com/tpu": chips})
    assert job["template"]["spec"]["nodeSelector"]["cloud.google.com/gke-tpu-topology"] == topology
    values = [variable.get("value") for variable in container["env"]]
    assert values == (["mine-1-hosts-0-0.mine-1:8476", str(hosts), None] if hosts > 1 else [])


def test_files_and_awkward_text_reach_the_container_unchanged(tmp_path):
    shutil.copy(ROOT / "examples/own_scheme.py", tmp_path / "my scheme.py")
    study = study_file(tmp_path, base={"plugins": ["my scheme.py"]})
    config_map, job_set = manifests(study, "--set", f'description="{AWKWARD}"')
    _, container = job_and_container(job_set)
    # Kubernetes expands $(NAME), and turns $$ into $.
    assert "$(" not in container["command"][-1].replace("$$", "")
    command = [word.replace("$$", "$") for word in container["command"]]
    assert command == ["attnres", "sweep", "./study.yaml", "--out=gs://b/out", f'--set=description="{AWKWARD}"']
    mounted = {mount["mountPath"]: config_map["binaryData"][mount["subPath"]] for mount in container["volumeMounts"]}
    assert {path: base64.b64decode(text) for path, text in mounted.items()} == {
        f"/study/{file.name}": file.read_bytes() for file in (study, tmp_path / "my scheme.py")
    }


def test_kubectl_is_given_what_a_dry_run_prints(tmp_path):
    env = stand_in(tmp_path / "kubectl", f'#!/bin/sh\n[ "$*" = "apply --filename=-" ] && cat > {tmp_path}/applied')
    attnres("launch", "jobset", "smoke", "--out=gs://b/out", "--image=mine:1", env=env)
    assert list(yaml.safe_load_all((tmp_path / "applied").read_text())) == manifests("smoke")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--name=My_Study", "small letters"),
        ("--out=/scratch/out", "would vanish with its pod"),
        ("--tpu=v5e-512", "--tpu 'v5e-512'"),
        ("--env=A", "KEY=VALUE"),
    ],
)
def test_what_kubernetes_would_refuse_or_lose_is_refused(option, message):
    with pytest.raises(UserError, match=message):
        manifests("smoke", option)
