"""Sweeping a study on Kubernetes, with one or more JobSets.

Each JobSet sweeps on a TPU slice or a set of GPU nodes. They share nothing but the study's folder, from which each
takes the next run that no other has. They are separate so that a preemption restarts one alone, and so that GKE does
not join the slices into one multislice program.
"""

import base64
import dataclasses
import hashlib
import json
import re
import signal
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import yaml

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note, warn
from attnres_jax.base.paths import is_remote
from attnres_jax.config import STDLIB
from attnres_jax.parallel import hosts
from sweeps.launchers import scheduler
from sweeps.launchers.preflight import Fleet, check_and_price
from sweeps.launchers.scheduler import Shipment, prepare_shipment, seconds_to_save
from sweeps.placement.target import parse_chip, parse_slice
from sweeps.planning.study import Study
from sweeps.process.stop_request import exit_status_for

type Manifest = dict[str, Any]

# A pod's name is made of this and of up to 23 more characters, and must be a DNS label.
_NAME = re.compile(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?")
_JOB = "hosts"
_CONTAINER = "sweep"
_STUDY_FOLDER = "/study"
_INSTANCE = "app.kubernetes.io/instance"
# The restarts after failures that were no preemption, such as a pod that ran out of memory.
_MOST_RESTARTS = 10
# `kubectl apply` repeats an object in an annotation of at most 256 KiB, and base64 adds a third.
_MOST_CONFIG_MAP_BYTES = 180 * 2**10
_GKE_ACCELERATORS = {
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
    "tpu7x": "tpu7x",
}
# For each JobSet, a line with its name and, once it has ended, Completed or Failed.
_STATES = 'jsonpath={range .items[*]}{.metadata.name}{" "}{.status.terminalState}{"\\n"}{end}'


class _Hardware(NamedTuple):
    hosts: int
    limits: dict[str, int]
    node_selector: dict[str, str]
    fleet: Fleet | None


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

    chips_per_host: int | None = None
    """The chips of each of its nodes, if they are not the usual number."""

    gpus: int | None = None
    """Otherwise, the GPUs of each node."""

    chip: str | None = None
    """Their kind, for the checks and the cost."""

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

    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Those of the JobSets, where Kueue looks for its queue."""

    annotations: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Those of the pods, where GKE looks before it mounts a bucket."""

    doctor: bool = False
    """Whether one JobSet runs the doctor, in place of the sweep."""

    force: bool = False
    """Whether to launch sizes that may not fit, and with a corpus that the pods may not find."""

    dry_run: bool = False
    """Whether to print the manifests instead of applying them."""

    def launch(self, source: str, out: str, assignments: Sequence[str] = ()) -> None:
        """Applies the manifests with kubectl. The arguments are those of `prepare_shipment`."""
        self._check(out)
        hardware = self._hardware()
        shipment = prepare_shipment(source, out, assignments, self.dry_run, self.doctor)
        self._check_corpora(shipment.study)
        check_and_price(shipment.study, shipment.bucket_folder, hardware.fleet, self.force)

        config_map = self._config_map(shipment)
        names = [f"{self.name}-{ending}" for ending in (["doc"] if self.doctor else range(self.workers))]
        manifests = [config_map] if shipment.files else []
        manifests += [self._job_set(name, shipment, hardware, config_map["metadata"]["name"]) for name in names]
        text = yaml.safe_dump_all(manifests, sort_keys=False)
        if self.dry_run:
            print(text, end="")
            return
        scheduler.require("kubectl")
        self._remove_ended()
        print(scheduler.run(["kubectl", "apply", "--filename=-"], dry_run=False, script=text), end="")
        note(
            f"`kubectl get jobset {names[0]}` shows how it ends, and once it runs, "
            f"`kubectl logs --follow job/{names[0]}-{_JOB}-0` what it prints."
        )

    def _remove_ended(self) -> None:
        """A JobSet that has ended never runs again, whatever is applied to it, and one that runs cannot be changed."""
        selector = f"--selector={_INSTANCE}={self.name}"
        listing = scheduler.run(["kubectl", "get", "jobsets", selector, f"--output={_STATES}"], False, script="")
        found = [line.split() for line in listing.splitlines()]
        running = [name for name, *ending in found if not ending]
        if running:
            raise UserError(
                f"These JobSets have not ended: {', '.join(running)}. Wait for them, choose another --name, or stop "
                f"them with `kubectl delete jobset {selector}`."
            )
        if found:
            # In the foreground, this waits for their Jobs and pods, whose names the new ones need.
            scheduler.run(["kubectl", "delete", "jobsets", *(name for name, _ in found), "--cascade=foreground"], False)

    def _check(self, out: str) -> None:
        if not _NAME.fullmatch(self.name):
            raise UserError(f"--name takes up to 40 small letters, digits and hyphens, got '{self.name}'.")
        if self.tpu and (self.gpus or self.nodes > 1 or self.chip):
            raise UserError("--tpu says which chips a JobSet has, and how many. Leave out --gpus, --nodes and --chip.")
        if self.chips_per_host and not self.tpu:
            raise UserError("--chips-per-host goes with --tpu.")
        if self.chip and not self.gpus:
            raise UserError("--chip goes with --gpus.")
        if _INSTANCE in self.labels:
            raise UserError(f"--label: {_INSTANCE} is set by --name.")
        if out.startswith("/") and not self._is_on_volume(out):
            raise UserError(f"{out} would vanish with its pod. Give a gs:// folder, or a path under a --volume.")
        if self.image is None and not self.dry_run:
            raise UserError("Give --image, a container image that has attnres installed.")
        if self.image is None:
            warn("Without --image, the manifests say YOUR_IMAGE.")

    def _check_corpora(self, study: Study) -> None:
        corpora = {corpus for run in study.cells.values() for corpus in run.config.data.weights} - {STDLIB}
        for corpus in sorted(corpora):
            if is_remote(corpus) or self._is_on_volume(corpus):
                continue
            finding = f"The corpus {corpus} is neither in a bucket nor on a --volume, so only the image could hold it."
            if not (self.force or self.dry_run):
                raise UserError(f"{finding} Upload it and add --set data.corpus=gs://..., or else add --force.")
            warn(finding)

    def _is_on_volume(self, path: str) -> bool:
        return any(PurePosixPath(path).is_relative_to(mount) for mount in self.volumes.values())

    def _config_map(self, shipment: Shipment) -> Manifest:
        """The files travel as bytes, since a plugin's hash enters the identities of its runs."""
        contents = [file.read_bytes() for file in shipment.files]
        if sum(len(content) for content in contents) > _MOST_CONFIG_MAP_BYTES:
            raise UserError("The study file and its plugins exceed the 180 KiB that kubectl can apply as a ConfigMap.")
        data = {f"file-{n}": base64.b64encode(content).decode() for n, content in enumerate(contents)}
        # Other files get another name, so that a pod which restarts finds those that it was launched with.
        name = f"{self.name}-{hashlib.sha256(json.dumps(data).encode()).hexdigest()[:10]}"
        return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": self._metadata(name), "binaryData": data}

    def _job_set(self, name: str, shipment: Shipment, hardware: _Hardware, config_map: str) -> Manifest:
        metadata = self._metadata(name)
        metadata["labels"] |= self.labels
        if self.tpu and hardware.hosts > 1:
            # All hosts of a JobSet must be those of one slice, which on GKE is a node pool.
            metadata["annotations"] = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
        stopped = {"containerName": _CONTAINER, "operator": "In", "values": [exit_status_for(signal.SIGTERM)]}
        pod = {"metadata": {"annotations": dict(self.annotations)}} if self.annotations else {}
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
            "template": {**pod, "spec": self._pod(name, shipment, hardware, config_map)},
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
                "failurePolicy": {"maxRestarts": 0 if self.doctor else _MOST_RESTARTS, "rules": [after_preemption]},
                "network": {"enableDNSHostnames": True},
                "replicatedJobs": [{"name": _JOB, "replicas": 1, "template": {"spec": job}}],
            },
        }

    def _pod(self, name: str, shipment: Shipment, hardware: _Hardware, config_map: str) -> Manifest:
        volumes: list[Manifest] = [{"name": "study", "configMap": {"name": config_map}}] if shipment.files else []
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
            "env": self._variables(name, hardware.hosts, {**shipment.environment, **self.environment}),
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

    def _variables(self, name: str, host_count: int, environment: Mapping[str, str]) -> list[Manifest]:
        variables: list[Manifest] = []
        if host_count > 1:
            index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
            variables += [
                {"name": hosts.COORDINATOR, "value": f"{name}-{_JOB}-0-0.{name}:{hosts.PORT}"},
                {"name": hosts.PROCESSES, "value": str(host_count)},
                {"name": hosts.PROCESS_ID, "valueFrom": index},
            ]
        return variables + [{"name": key, "value": _literal(value)} for key, value in environment.items()]

    def _hardware(self) -> _Hardware:
        if self.tpu is not None:
            return self._slice(self.tpu)
        if self.gpus is None:
            return _Hardware(self.nodes, limits={}, node_selector={}, fleet=None)
        fleet = None
        if self.chip is None:
            warn("Without --chip, nothing tells whether the runs fit these GPUs, or how long they take.")
        else:
            fleet = Fleet(parse_chip(self.chip), self.gpus * self.nodes, self.nodes > 1, self.workers)
        return _Hardware(self.nodes, {"nvidia.com/gpu": self.gpus}, node_selector={}, fleet=fleet)

    def _slice(self, name: str) -> _Hardware:
        tpu = parse_slice(name, option="--tpu")
        per_host = self.chips_per_host or tpu.chips_per_host
        possible = {tpu.chips_per_host, min(tpu.chips, 4)}
        if per_host not in possible:
            raise UserError(f"--chips-per-host: the hosts of a {name} have {' or '.join(map(str, sorted(possible)))}.")
        if len(possible) > 1 and self.chips_per_host is None:
            note(f"This asks for one node of {per_host} chips. If xpk made the cluster, add --chips-per-host 4.")
        node_selector = {
            "cloud.google.com/gke-tpu-accelerator": _GKE_ACCELERATORS[tpu.generation],
            "cloud.google.com/gke-tpu-topology": "x".join(str(side) for side in tpu.sides),
        }
        host_count = tpu.chips // per_host
        fleet = Fleet(tpu.generation, tpu.devices, host_count > 1, self.workers)
        return _Hardware(host_count, {"google.com/tpu": per_host}, node_selector, fleet)

    def _metadata(self, name: str) -> Manifest:
        return {"name": name, "labels": {_INSTANCE: self.name}}


def _literal(text: str) -> str:
    """Kubernetes would replace `$(NAME)` by a variable's value."""
    return text.replace("$", "$$")
