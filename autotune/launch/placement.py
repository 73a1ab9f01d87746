"""Reserves devices on a Ray cluster, in as many slots as fit side by side."""

import socket
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from autotune.launch.node import Node
from autotune.launch.slot import Slot
from autotune.spec.errors import BadInput, RunFailed
from autotune.spec.facts import DeviceKind, Hardware
from autotune.spec.host import host_cores
from autotune.spec.knobs import divisors

_WAIT_SECONDS = 120  # for the first slot; the others are taken only if they are free now
_FREE_NOW_SECONDS = 2
# On another machine the user's paths mean nothing, so only the settings of the training libraries travel.
_FORWARDED = ("NCCL_", "PYTORCH_", "TORCH_NCCL_", "CUBLAS_", "CUDNN_", "GLOO_")


@dataclass(frozen=True)
class Layout:
    device: DeviceKind
    gpus: int
    ranks_per_node: int
    threads: int
    slots: int


def plan_layout(nodes: list[dict[str, float]], gpus: int | None, cpu_ranks: int, is_private: bool) -> Layout:
    """`nodes` holds each node's resources. `cpu_ranks` is the default where there is no GPU."""
    device: DeviceKind = "cuda" if any(node.get("GPU") for node in nodes) else "cpu"
    resource = "GPU" if device == "cuda" else "CPU"
    nodes = [node for node in nodes if node.get(resource, 0) >= 1]
    counts = [int(node[resource]) for node in nodes]
    gpus = gpus or (sum(counts) if device == "cuda" else cpu_ranks)
    if is_private and device == "cpu":
        # Trials that share one machine's caches and memory bus would disturb each other's timings.
        return Layout(device, gpus, gpus, max(1, host_cores() // gpus), 1)
    threads = max(1, min((int(node.get("CPU", 0) // node[resource]) for node in nodes), default=1))
    for each in reversed(divisors(gpus)):
        if sum(count >= each for count in counts) >= gpus // each:
            return Layout(device, gpus, each, threads, sum(count // each for count in counts) // (gpus // each))
    where = "this machine" if is_private else "the cluster"
    fix = f"The nearest is {max(counts)}" if counts and gpus > sum(counts) else "Give a number that spreads evenly"
    raise BadInput(
        f"gpus: {where} has {sum(counts)} {resource}s on {len(counts)} node(s), which cannot hold {gpus}. {fix}."
    )


def reserve(layout: Layout, most: int, environment: dict[str, str], is_private: bool) -> tuple[list[Slot], Hardware]:
    threads = environment.get("OMP_NUM_THREADS", "")
    if not is_private:
        environment = {name: value for name, value in environment.items() if name.startswith(_FORWARDED)}
    node_arguments = (
        layout.device,
        int(threads) if threads.isdecimal() else layout.threads,
        environment,
        not is_private,
    )
    bundle = {
        "GPU" if layout.device == "cuda" else "CPU": 1
        if is_private and layout.device == "cpu"
        else layout.ranks_per_node
    }
    groups: list[Any] = []
    while len(groups) < min(most, layout.slots):
        group = placement_group([bundle] * (layout.gpus // layout.ranks_per_node), strategy="STRICT_SPREAD")
        if not group.wait(_FREE_NOW_SECONDS if groups else _WAIT_SECONDS):
            remove_placement_group(group)
            break
        groups.append(group)
    if not groups:
        raise RunFailed(f"The cluster had no {layout.gpus} devices free within {_WAIT_SECONDS} s. Try again later.")
    actors = [[_start_node(group, i, bundle, node_arguments) for i in range(group.bundle_count)] for group in groups]
    found = [ray.get([node.hardware.remote() for node in nodes]) for nodes in actors]
    hardware = _weakest(found, layout)
    slots = []
    for group, nodes, kinds in zip(groups, actors, found, strict=True):
        if all(kind.name == hardware.name for kind in kinds):
            slots.append(_slot(group, nodes, layout))
        else:  # speeds from different devices cannot be compared
            remove_placement_group(group)
    if not slots:
        names = ", ".join(sorted({kind.name for kinds in found for kind in kinds}))
        raise BadInput(f"gpus: a trial of {layout.gpus} would mix devices ({names}). Give fewer.")
    return slots, hardware


def _start_node(group: Any, index: int, bundle: dict[str, int], arguments: tuple[Any, ...]) -> Any:
    options = {"num_cpus": bundle.get("CPU", 0), "num_gpus": bundle.get("GPU", 0)}
    strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=index)
    return ray.remote(Node).options(**options, scheduling_strategy=strategy).remote(*arguments)


def _weakest(found: list[list[Hardware]], layout: Layout) -> Hardware:
    first = found[0][0]
    if first.device != layout.device:
        raise RunFailed(
            f"There is a GPU, but torch {first.versions['torch']} cannot use it. Install a CUDA build of torch, "
            "or set CUDA_VISIBLE_DEVICES= to tune on CPU ranks."
        )
    same = [kind for kinds in found for kind in kinds if kind.name == first.name]
    fields = ("free_bytes", "host_free_bytes", "can_build_device_ops", "can_build_host_ops", "has_async_io")
    weakest = {field: min(getattr(kind, field) for kind in same) for field in fields}
    return first.model_copy(update=weakest | {"count": layout.ranks_per_node})


def _slot(group: Any, nodes: list[Any], layout: Layout) -> Slot:
    by_id = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    placed = placement_group_table(group)["bundles_to_node_id"]
    ids = [placed[index] for index in range(len(nodes))]
    devices = []
    for node_id, visible in zip(ids, ray.get([node.visible_gpus.remote() for node in nodes]), strict=True):
        # Ray counts CPUs without naming them, so the reservation stands for the name.
        names = [f"gpu{gpu}" for gpu in visible] or [
            f"cpu-{group.id.hex()[:6]}-{i}" for i in range(layout.ranks_per_node)
        ]
        devices += [f"{by_id[node_id]}/{node_id[:6]}/{name}" for name in names]
    hosts = {node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes()}
    cores_here = sum(hosts[node_id] == socket.gethostname() for node_id in ids) * layout.ranks_per_node * layout.threads
    return Slot(nodes, [by_id[node_id] for node_id in ids], devices, cores_here)
