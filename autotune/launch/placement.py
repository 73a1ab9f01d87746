"""Reserves devices on a Ray cluster, in as many slots as fit side by side."""

import socket
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from autotune.launch.node import Node
from autotune.launch.slot import Slot
from autotune.spec.errors import BadInput, RunFailed
from autotune.spec.facts import DeviceKind, Hardware
from autotune.spec.units import divisors
from autotune.worker.host import host_cores

# A run needs one slot, so it waits for that. It takes further slots only if they are free now.
_FIRST_SLOT_SECONDS = 120
_FURTHER_SLOT_SECONDS = 2
# On another machine the user's paths mean nothing, so only the settings of the training libraries travel.
_FORWARDED_PREFIXES = ("NCCL_", "PYTORCH_", "TORCH_NCCL_", "CUBLAS_", "CUDNN_", "GLOO_")
# A trial may land on any node, so of these fields of `Hardware` the lowest value counts.
_LIMITS = ("free_bytes", "host_free_bytes", "can_build_device_ops", "can_build_host_ops", "has_async_io")

Resources = dict[str, float]  # as Ray counts them, such as {"CPU": 96, "GPU": 8}


@dataclass(frozen=True)
class Layout:
    """A layout says how a trial's ranks are spread over nodes, and how many trials fit side by side."""

    device: DeviceKind
    gpus: int  # of one trial; on a CPU, its ranks
    ranks_per_node: int
    threads: int  # of one rank
    slots: int

    @property
    def nodes_per_trial(self) -> int:
        """The number of nodes that one trial spans."""
        return self.gpus // self.ranks_per_node


def plan_layout(nodes: list[Resources], gpus: int | None, cpu_ranks: int, is_private: bool) -> Layout:
    """Spreads a trial evenly over as few nodes as possible.

    Without `gpus`, a trial takes every GPU, or `cpu_ranks` ranks where there is no GPU.
    """
    device: DeviceKind = "cuda" if any(node.get("GPU") for node in nodes) else "cpu"
    resource = _resource_of(device)
    nodes = [node for node in nodes if node.get(resource, 0) >= 1]
    counts = [int(node[resource]) for node in nodes]
    if not gpus:
        gpus = sum(counts) if device == "cuda" else cpu_ranks
    if is_private and device == "cpu":
        # Trials that share one machine's caches and memory bus would disturb each other's timings.
        return Layout(device, gpus, ranks_per_node=gpus, threads=max(1, host_cores() // gpus), slots=1)

    cores_per_device = [int(node.get("CPU", 0) // node[resource]) for node in nodes]
    threads = max(1, min(cores_per_device, default=1))
    for ranks_per_node in reversed(divisors(gpus)):
        nodes_per_trial = gpus // ranks_per_node
        large_enough = [count for count in counts if count >= ranks_per_node]
        if len(large_enough) >= nodes_per_trial:
            bundles = sum(count // ranks_per_node for count in large_enough)
            return Layout(device, gpus, ranks_per_node, threads, slots=bundles // nodes_per_trial)

    where = "this machine" if is_private else "the cluster"
    fix = f"The nearest is {max(counts)}" if counts and gpus > sum(counts) else "Give a number that spreads evenly"
    raise BadInput(
        f"gpus: {where} has {sum(counts)} {resource}s on {len(counts)} node(s), which cannot hold {gpus}. {fix}."
    )


def reserve(
    layout: Layout, max_slots: int, environment: dict[str, str], is_private: bool, python: str | None = None
) -> tuple[list[Slot], Hardware]:
    """Reserves slots of one kind of device. Gives them, and the hardware that a trial has in any of them."""
    bundle = _bundle(layout, is_private)
    groups = _reserve_groups([bundle] * layout.nodes_per_trial, min(max_slots, layout.slots))
    if not groups:
        raise RunFailed(
            f"The cluster had no {layout.gpus} devices free within {_FIRST_SLOT_SECONDS} s. Try again later."
        )
    node_arguments = (*_node_arguments(layout, environment, is_private), python)
    nodes_by_group = [_start_nodes(group, bundle, node_arguments) for group in groups]
    hardware_by_group = [ray.get([node.hardware.remote() for node in nodes]) for nodes in nodes_by_group]
    all_hardware = [each for of_group in hardware_by_group for each in of_group]
    hardware = _weakest(all_hardware, layout)

    slots = []
    for group, nodes, of_group in zip(groups, nodes_by_group, hardware_by_group, strict=True):
        if all(each.name == hardware.name for each in of_group):
            slots.append(_slot(group, nodes, layout))
        else:  # speeds from different devices cannot be compared
            remove_placement_group(group)
    if not slots:
        names = ", ".join(sorted({each.name for each in all_hardware}))
        raise BadInput(f"gpus: a trial of {layout.gpus} would mix devices ({names}). Give fewer.")
    return slots, hardware


def _resource_of(device: DeviceKind) -> str:
    return "GPU" if device == "cuda" else "CPU"


def _bundle(layout: Layout, is_private: bool) -> Resources:
    """Gives what a trial reserves on each of its nodes."""
    if is_private and layout.device == "cpu":
        return {"CPU": 1}  # the machine is ours alone, and may have fewer cores than ranks
    return {_resource_of(layout.device): layout.ranks_per_node}


def _reserve_groups(bundles: list[Resources], max_groups: int) -> list[PlacementGroup]:
    groups: list[PlacementGroup] = []
    while len(groups) < max_groups:
        group = placement_group(bundles, strategy="STRICT_SPREAD")
        if not group.wait(_FURTHER_SLOT_SECONDS if groups else _FIRST_SLOT_SECONDS):
            remove_placement_group(group)
            break
        groups.append(group)
    return groups


def _node_arguments(layout: Layout, environment: dict[str, str], is_private: bool) -> tuple[Any, ...]:
    """Gives the first arguments of `Node`. The user's own number of threads wins over the layout's."""
    users_threads = environment.get("OMP_NUM_THREADS", "")
    threads = int(users_threads) if users_threads.isdecimal() else layout.threads
    inherit = not is_private
    if inherit:
        environment = {name: value for name, value in environment.items() if name.startswith(_FORWARDED_PREFIXES)}
    return layout.device, threads, environment, inherit


def _start_nodes(group: PlacementGroup, bundle: Resources, arguments: tuple[Any, ...]) -> list[Any]:
    """Starts an actor of `Node` in each bundle of the group."""
    nodes = []
    for index in range(group.bundle_count):
        actor = ray.remote(Node).options(
            num_cpus=bundle.get("CPU", 0),
            num_gpus=bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=index),
        )
        nodes.append(actor.remote(*arguments))
    return nodes


def _weakest(found: list[Hardware], layout: Layout) -> Hardware:
    """Gives the first node's hardware, with the lowest limits among the nodes that have the same device."""
    first = found[0]
    if first.device != layout.device:
        raise RunFailed(
            f"There is a GPU, but torch {first.versions['torch']} cannot use it. Install a CUDA build of torch, "
            "or set CUDA_VISIBLE_DEVICES= to tune on CPU ranks."
        )
    alike = [each for each in found if each.name == first.name]
    limits = {field: min(getattr(each, field) for each in alike) for field in _LIMITS}
    return first.model_copy(update=limits | {"count": layout.ranks_per_node})


def _slot(group: PlacementGroup, nodes: list[Any], layout: Layout) -> Slot:
    machines_by_id = {machine["NodeID"]: machine for machine in ray.nodes()}
    ids_by_bundle = placement_group_table(group)["bundles_to_node_id"]
    machines = [machines_by_id[ids_by_bundle[index]] for index in range(len(nodes))]
    visible_gpus = ray.get([node.visible_gpus.remote() for node in nodes])

    devices = []
    for machine, gpus in zip(machines, visible_gpus, strict=True):
        if gpus:
            names = [f"gpu{gpu}" for gpu in gpus]
        else:  # Ray counts CPUs without naming them, so the reservation stands for the name
            names = [f"cpu-{group.id.hex()[:6]}-{rank}" for rank in range(layout.ranks_per_node)]
        devices += [f"{machine['NodeManagerAddress']}/{machine['NodeID'][:6]}/{name}" for name in names]

    addresses = [machine["NodeManagerAddress"] for machine in machines]
    here = [machine for machine in machines if machine["NodeManagerHostname"] == socket.gethostname()]
    return Slot(nodes, addresses, devices, cores_here=len(here) * layout.ranks_per_node * layout.threads)
