"""Sweeping a study on Kubernetes, with one or more JobSets.

Each JobSet sweeps on a TPU slice or a set of GPU nodes. They share nothing but the study's folder, from which each
takes the next run that no other has. They are separate so that a preemption restarts one alone, and so that GKE does
not join the slices into one multislice program.
"""

import base64
import dataclasses
import re
import signal
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.parallel import hosts
from sweeps.launchers import scheduler
from sweeps.launchers.scheduler import Shipment, prepare_shipment, seconds_to_save
from sweeps.placement.target import parse_slice
from sweeps.process.stop_request import exit_status_for

type Manifest = dict[str, Any]

# A pod's name is made of this and of up to 23 more characters, and must be a DNS label.
_NAME = re.compile(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?")
_JOB = "hosts"
_CONTAINER = "sweep"
_STUDY_FOLDER = "/study"
_COORDINATOR_PORT = 8476
# The restarts after failures that were no preemption. Each tries the failed runs again.
_MOST_RESTARTS = 10
_MOST_CONFIG_MAP_BYTES = 2**20
_GKE_ACCELERATORS = {
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
    "tpu7x": "tpu7x",
}
_CHIPS_PER_HOST = 4


class _Hardware(NamedTuple):
    hosts: int
    limits: dict[str, int]
    node_selector: dict[str, str]


@dataclasses.dataclass(frozen=True)
class JobSets:
    """The JobSets that a Kubernetes cluster is asked for."""

    image: str | None
    """A container image that has attnres installed. Only a dry run can do without."""

    name: str = "attnres"
    """What the names of the objects start with."""

    workers: int = 1
    """How many JobSets there are."""

    tpu: str | None = None
    """The slice of each JobSet on GKE, such as `v5p-64`."""

    gpus: int | None = None
    """Otherwise, the GPUs of each node."""

    nodes: int = 1
    """And the nodes of each JobSet."""

    service_account: str | None = None
    """The Kubernetes service account, which must be able to read and write the bucket."""

    node_selector: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Labels that the nodes must have."""

    volumes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Where to mount each persistent volume claim."""

    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Further variables for the sweep."""

    dry_run: bool = False
    """Whether to print the manifests instead of applying them."""

    def launch(self, source: str, out: str, assignments: Sequence[str] = ()) -> None:
        """Applies the manifests with kubectl. The arguments are those of `prepare_shipment`."""
        self._check(out)
        shipment = prepare_shipment(source, out, assignments, self.dry_run)
        manifests = [self._config_map(shipment)] if shipment.files else []
        manifests += [self._job_set(f"{self.name}-{number}", shipment) for number in range(self.workers)]
        text = yaml.safe_dump_all(manifests, sort_keys=False)
        if self.dry_run:
            print(text, end="")
            return
        scheduler.require("kubectl")
        print(scheduler.run(["kubectl", "apply", "--filename=-"], dry_run=False, script=text), end="")

    def _check(self, out: str) -> None:
        if not _NAME.fullmatch(self.name):
            raise UserError(f"--name takes up to 40 small letters, digits and hyphens, got '{self.name}'.")
        if self.tpu and (self.gpus or self.nodes > 1):
            raise UserError("--tpu says how many hosts and chips a JobSet has. Leave out --gpus and --nodes.")
        is_on_volume = any(f"{out}/".startswith(f"{path.rstrip('/')}/") for path in self.volumes.values())
        if out.startswith("/") and not is_on_volume:
            raise UserError(f"{out} would vanish with its pod. Give a gs:// folder, or a path under a --volume.")
        if self.image is None and not self.dry_run:
            raise UserError("Give --image, a container image that has attnres installed.")
        if self.image is None:
            warn("Without --image, the manifests say YOUR_IMAGE.")

    def _config_map(self, shipment: Shipment) -> Manifest:
        """The files travel as bytes, since a plugin's hash enters the identities of its runs."""
        contents = [file.read_bytes() for file in shipment.files]
        if sum(len(content) for content in contents) > _MOST_CONFIG_MAP_BYTES:
            raise UserError("The study file and its plugins exceed the 1 MiB of a ConfigMap.")
        return {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": self._metadata(self.name),
            "binaryData": {f"file-{n}": base64.b64encode(content).decode() for n, content in enumerate(contents)},
        }

    def _job_set(self, name: str, shipment: Shipment) -> Manifest:
        hardware = self._hardware()
        metadata = self._metadata(name)
        if self.tpu and hardware.hosts > 1:
            # All hosts of a JobSet must be those of one slice, which on GKE is a node pool.
            metadata["annotations"] = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
        stopped = {"containerName": _CONTAINER, "operator": "In", "values": [exit_status_for(signal.SIGTERM)]}
        job = {
            "completionMode": "Indexed",
            "completions": hardware.hosts,
            "parallelism": hardware.hosts,
            # The hosts of a JobSet can only start together, so any failure ends the Job, and all restart.
            "backoffLimit": 0,
            "podFailurePolicy": {
                "rules": [
                    {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                    {"action": "FailJob", "onExitCodes": stopped},
                ]
            },
            "template": {"spec": self._pod(name, shipment, hardware)},
        }
        after_preemption = {
            "name": "preemption",
            "action": "RestartJobSetAndIgnoreMaxRestarts",
            "onJobFailureReasons": ["PodFailurePolicy"],
        }
        return {
            "apiVersion": "jobset.x-k8s.io/v1alpha2",
            "kind": "JobSet",
            "metadata": metadata,
            "spec": {
                "failurePolicy": {"maxRestarts": _MOST_RESTARTS, "rules": [after_preemption]},
                "network": {"enableDNSHostnames": True},
                "replicatedJobs": [{"name": _JOB, "replicas": 1, "template": {"spec": job}}],
            },
        }

    def _pod(self, name: str, shipment: Shipment, hardware: _Hardware) -> Manifest:
        volumes: list[Manifest] = [{"name": "study", "configMap": {"name": self.name}}] if shipment.files else []
        mounts = [
            {"name": "study", "subPath": f"file-{n}", "mountPath": f"{_STUDY_FOLDER}/{file.name}"}
            for n, file in enumerate(shipment.files)
        ]
        for n, (claim, path) in enumerate(self.volumes.items()):
            volumes.append({"name": f"volume-{n}", "persistentVolumeClaim": {"claimName": claim}})
            mounts.append({"name": f"volume-{n}", "mountPath": path})
        if self.gpus:
            # NCCL needs more shared memory than a container has by default.
            volumes.append({"name": "shared-memory", "emptyDir": {"medium": "Memory"}})
            mounts.append({"name": "shared-memory", "mountPath": "/dev/shm"})

        container = {
            "name": _CONTAINER,
            "image": self.image or "YOUR_IMAGE",
            "workingDir": _STUDY_FOLDER,
            "command": ["attnres", *(_literal(argument) for argument in shipment.arguments)],
            "env": self._variables(name, hardware.hosts),
            "resources": {"limits": dict(hardware.limits)},
            "volumeMounts": mounts,
        }
        pod = {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": seconds_to_save(shipment.study.cells.values()),
            "nodeSelector": {**hardware.node_selector, **self.node_selector},
            "containers": [container],
            "volumes": volumes,
        }
        if self.service_account:
            pod["serviceAccountName"] = self.service_account
        return pod

    def _variables(self, name: str, host_count: int) -> list[Manifest]:
        variables: list[Manifest] = []
        if host_count > 1:
            index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
            variables += [
                {"name": hosts.COORDINATOR, "value": f"{name}-{_JOB}-0-0.{name}:{_COORDINATOR_PORT}"},
                {"name": hosts.PROCESSES, "value": str(host_count)},
                {"name": hosts.PROCESS_ID, "valueFrom": index},
            ]
        return variables + [{"name": key, "value": _literal(value)} for key, value in self.environment.items()]

    def _hardware(self) -> _Hardware:
        if self.tpu is None:
            return _Hardware(self.nodes, {"nvidia.com/gpu": self.gpus} if self.gpus else {}, node_selector={})
        generation, chips, sides = parse_slice(self.tpu, option="--tpu")
        is_one_host = len(sides) == 2 and chips <= 8
        per_host = chips if is_one_host else _CHIPS_PER_HOST
        node_selector = {
            "cloud.google.com/gke-tpu-accelerator": _GKE_ACCELERATORS[generation],
            "cloud.google.com/gke-tpu-topology": "x".join(str(side) for side in sides),
        }
        return _Hardware(chips // per_host, {"google.com/tpu": per_host}, node_selector)

    def _metadata(self, name: str) -> Manifest:
        return {"name": name, "labels": {"app.kubernetes.io/instance": self.name}}


def _literal(text: str) -> str:
    """Kubernetes would replace `$(NAME)` by a variable's value."""
    return text.replace("$", "$$")
