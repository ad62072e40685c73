import base64
import json
import shutil
import sys
import types

import pytest
import yaml

from attnres_jax.base.errors import UserError
from sweeps.launchers import scheduler
from tests.support.helpers import ROOT, SAMPLES, read_json
from tests.sweeps.launchers.support import AWKWARD, attnres, stand_in, study_file

EVERY_OPTION = ["--service-account=me", "--node-selector=a.io/pool=b", "--volume=data=/data", "--env=A=$(B)"]
EVERY_OPTION += ["--label=kueue.x-k8s.io/queue-name=multislice-queue", "--annotation=gke-gcsfuse/volumes=true"]
# As a cluster does, it keeps what is applied, and leaves the status of a JobSet that exists alone.
KUBECTL = """#!{python}
import json, pathlib, sys, yaml
file = pathlib.Path(__file__).with_name("cluster.json")
objects = json.loads(file.read_text()) if file.exists() else {{}}
match sys.argv[1:]:
    case ["apply", "--filename=-"]:
        for one in yaml.safe_load_all(sys.stdin):
            objects[one["metadata"]["name"]] = objects.get(one["metadata"]["name"], {{}}) | one
    case ["get", "jobsets", selector, output] if "{{.status.terminalState}}" in output:
        key, value = selector.split("=")[1:]
        for name, one in objects.items():
            if one["kind"] == "JobSet" and one["metadata"]["labels"][key] == value:
                print(name, one.get("status", {{}}).get("terminalState", ""))
    case ["delete", "jobsets", *names, "--cascade=foreground"]:
        objects = {{name: one for name, one in objects.items() if name not in names}}
    case _:
        sys.exit(1)
file.write_text(json.dumps(objects))
"""


@pytest.fixture
def cluster(tmp_path, storage, monkeypatch):
    monkeypatch.setattr(scheduler, "time", types.SimpleNamespace(time=lambda: 1.7e9))
    env = stand_in(tmp_path / "kubectl", KUBECTL.format(python=sys.executable))
    file = tmp_path / "cluster.json"

    def launch(study, *options):
        attnres("launch", "jobset", study, "--out=gs://study/out", "--image=mine:1", *options, env=env)
        return read_json(file)

    def end(**states):
        ended = {
            name: one | {"status": {"terminalState": states.get(name[-1], "Completed")}}
            for name, one in read_json(file).items()
        }
        file.write_text(json.dumps(ended))

    return types.SimpleNamespace(launch=launch, end=end, file=file)


def manifests(study, *options):
    shown = attnres("launch", "jobset", study, "--out=gs://study/out", "--image=mine:1", "--dry-run", *options).stdout
    return list(yaml.safe_load_all(shown))


def job_and_container(job_set):
    job = job_set["spec"]["replicatedJobs"][0]["template"]["spec"]
    return job, job["template"]["spec"]["containers"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "hardware", [[], ["--tpu=v5p-64"], ["--gpus=8", "--nodes=2"], ["--tpu=v6e-8", "--chips-per-host=4", "--doctor"]]
)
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
    values = [variable.get("value") for variable in container["env"][:-2]]
    assert values == (["mine-1-hosts-0-0.mine-1:8476", str(hosts), None] if hosts > 1 else [])


def test_files_and_awkward_text_reach_the_container_unchanged(tmp_path):
    shutil.copy(ROOT / "examples/own_scheme.py", tmp_path / "my scheme.py")
    study = study_file(tmp_path, base={"plugins": ["my scheme.py"]})
    config_map, job_set = manifests(study, "--set", f'description="{AWKWARD}"')
    _, container = job_and_container(job_set)
    # Kubernetes expands $(NAME), and turns $$ into $.
    assert "$(" not in container["command"][-1].replace("$$", "")
    command = [word.replace("$$", "$") for word in container["command"]]
    assert command == ["attnres", "sweep", "./study.yaml", "--out=gs://study/out", f'--set=description="{AWKWARD}"']
    mounted = {mount["mountPath"]: config_map["binaryData"][mount["subPath"]] for mount in container["volumeMounts"]}
    assert {path: base64.b64decode(text) for path, text in mounted.items()} == {
        f"/study/{file.name}": file.read_bytes() for file in (study, tmp_path / "my scheme.py")
    }


def test_kubectl_is_given_what_a_dry_run_prints(cluster):
    assert list(cluster.launch("smoke").values()) == manifests("smoke")


def test_a_launch_replaces_jobsets_that_have_ended_and_touches_none_that_run(cluster, tmp_path):
    first = cluster.launch(study_file(tmp_path), "--workers=2")
    other = study_file(tmp_path, seeds=[5])
    with pytest.raises(UserError, match="have not ended: attnres-0, attnres-1"):
        cluster.launch(other)
    assert read_json(cluster.file) == first

    cluster.end(**{"1": "Failed"})
    second = cluster.launch(other)
    (new_files,) = second.keys() - first.keys()
    job, _ = job_and_container(second["attnres-0"])
    assert "status" not in second["attnres-0"] and "attnres-1" not in second
    assert job["template"]["spec"]["volumes"][0]["configMap"]["name"] == new_files


def test_a_corpus_that_the_bucket_lacks_is_refused(cluster):
    with pytest.raises(UserError, match="gs://study/corpsu"):
        cluster.launch("smoke", "--set=data.corpus=gs://study/corpsu")
    assert not cluster.file.exists()


def test_a_corpus_that_only_this_machine_has_is_refused(cluster):
    here = f"--set=data.corpus={SAMPLES / 'store'}"
    with pytest.raises(UserError, match="neither in a bucket nor on a --volume"):
        cluster.launch("smoke", here)
    assert cluster.launch("smoke", here, f"--volume=data={SAMPLES}")


def test_a_size_that_may_not_fit_is_refused_and_one_that_does_is_priced_as_plan_does():
    study = ["paper", "--set=sizes=[194M,528M]", "--set=variants=[prenorm]"]
    with pytest.raises(UserError, match=r"fit 8 x v5e, of 16 GiB each: .*528M needs.*--force"):
        manifests(*study, "--tpu=v5e-8")
    assert manifests(*study, "--tpu=v5e-8", "--force")

    launched = attnres("launch", "jobset", *study, "--out=gs://study/out", "--gpus=8", "--chip=h100", "--dry-run")
    planned = attnres("plan", *study, "--devices=8", "--chip=h100")
    cost = launched.stderr[launched.stderr.index("On 8 x h100") :]
    assert "device-hours" in cost and cost in planned.stdout and planned.stderr in launched.stderr


def test_the_doctor_gets_one_slice_as_xpk_builds_it_with_its_queue_and_its_volumes():
    (job_set,) = manifests("smoke", "--tpu=v6e-8", "--chips-per-host=4", "--workers=8", "--doctor", *EVERY_OPTION)
    job, container = job_and_container(job_set)
    assert (job["parallelism"], container["resources"]["limits"]) == (2, {"google.com/tpu": 4})
    assert container["command"] == ["attnres", "doctor", "--study=smoke", "--out=gs://study/out"]
    assert job_set["spec"]["failurePolicy"]["maxRestarts"] == 0
    assert job_set["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "multislice-queue"
    assert job["template"]["metadata"]["annotations"] == {"gke-gcsfuse/volumes": "true"}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--name=My_Study", "small letters"),
        ("--out=/scratch/out", "would vanish with its pod"),
        ("--tpu=v5e-512", "--tpu 'v5e-512'"),
        ("--env=A", "KEY=VALUE"),
        ("--tpu=v5p-64 --chips-per-host=8", "hosts of a v5p-64 have 4"),
        ("--gpus=8 --chip=h101", "Did you mean"),
    ],
)
def test_what_kubernetes_would_refuse_or_lose_is_refused(option, message):
    with pytest.raises(UserError, match=message):
        manifests("smoke", *option.split())
