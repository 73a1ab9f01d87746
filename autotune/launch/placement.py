"""Reserves devices on a Ray cluster, in as many slots as fit side by side."""

import contextlib
import functools
import os
import socket
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from autotune.launch import gpus as gpu_choice
from autotune.launch.node import Node
from autotune.launch.rank_environment import RankEnvironment
from autotune.launch.sites import Site, check_ranks
from autotune.launch.slot import Slot
from autotune.spec.errors import BadInput, RunFailed
from autotune.spec.facts import DeviceKind, Hardware
from autotune.spec.units import counted, divisors
from autotune.spec.workload import Launch
from autotune.worker.host import host_cores

# A run needs one slot, so it waits for that. It takes further slots only if they are free now.
_FIRST_SLOT_SECONDS = 120
_FURTHER_SLOT_SECONDS = 2
# A trial may land on any node, so of these fields of `Hardware` the lowest value counts.
_LIMITS = (
    "free_bytes",
    "host_free_bytes",
    "shared_memory_bytes",
    "can_build_device_ops",
    "can_build_host_ops",
    "has_async_io",
)
_WITHOUT_GPUS = "Or set CUDA_VISIBLE_DEVICES= to tune on CPU ranks."

Resources = dict[str, float]  # as Ray counts them, such as {"CPU": 96, "GPU": 8}


@dataclass(frozen=True)
class Layout:
    """A layout says how a trial's ranks are spread over nodes, and how many trials fit side by side."""

    device: DeviceKind
    gpus: int  # of one trial; on a CPU, its ranks
    ranks_per_node: int
    slots: int
    cores_per_rank: float

    @property
    def threads(self) -> int:
        """The number of threads that one rank computes with."""
        return max(1, int(self.cores_per_rank))

    @property
    def nodes_per_trial(self) -> int:
        """The number of nodes that one trial spans."""
        return self.gpus // self.ranks_per_node


class _NodeActor(Node):
    """A node takes its GPUs from Ray's ids, since a cluster can be told to leave CUDA_VISIBLE_DEVICES alone."""

    def __init__(self, ranks: RankEnvironment, working_folder: str) -> None:
        with contextlib.suppress(OSError):  # a cluster's node need not have it
            os.chdir(working_folder)
        super().__init__(ranks, ray.get_gpu_ids())


def plan_layout(nodes: list[Resources], gpus: int | None, cpu_ranks: int, site: Site) -> Layout:
    """Spreads a trial evenly over as few nodes as possible.

    Without `gpus`, a trial takes every GPU, or `cpu_ranks` ranks where there is no GPU.
    """
    device: DeviceKind = "cuda" if any(node.get("GPU") for node in nodes) else "cpu"
    resource = _resource_of(device)
    nodes = [node for node in nodes if node.get(resource, 0) >= 1]
    counts = [int(node[resource]) for node in nodes]
    if not gpus:
        gpus = sum(counts) if device == "cuda" else cpu_ranks
    if site is Site.MACHINE and device == "cpu":
        check_ranks(gpus, site)
        # Trials that share one machine's caches and memory bus would disturb each other's timings.
        return Layout(device, gpus, ranks_per_node=gpus, slots=1, cores_per_rank=host_cores() / gpus)

    cores_per_rank = min((node.get("CPU", 0) / node[resource] for node in nodes), default=1)
    for ranks_per_node in reversed(divisors(gpus)):
        nodes_per_trial = gpus // ranks_per_node
        large_enough = [count for count in counts if count >= ranks_per_node]
        if len(large_enough) >= nodes_per_trial:
            bundles = sum(count // ranks_per_node for count in large_enough)
            return Layout(device, gpus, ranks_per_node, bundles // nodes_per_trial, cores_per_rank)

    fix = f"The nearest is {max(counts)}" if counts and gpus > sum(counts) else "Give a number that spreads evenly"
    raise BadInput(
        f"gpus: {site.value} has {sum(counts)} {resource}s on {len(counts)} node(s), which cannot hold {gpus}. {fix}."
    )


def reserve(
    layout: Layout, max_slots: int, site: Site, environment: dict[str, str], python: str | None, script: Launch | None
) -> tuple[list[Slot], Hardware]:
    """Reserves slots of one kind of device. Gives them, and the hardware that a trial has in any of them."""
    bundle = _bundle(layout, site)
    groups = _reserve_groups([bundle] * layout.nodes_per_trial, min(max_slots, layout.slots))
    if not groups:
        raise RunFailed(
            f"The cluster did not have {counted(layout.gpus, 'device')} free within {_FIRST_SLOT_SECONDS} s. "
            "Try again later."
        )
    ranks = RankEnvironment.of(site, layout.device, layout.threads, python, environment, script)
    candidates = [_slot(group, layout, functools.partial(_start_nodes, group, bundle, ranks)) for group in groups]
    if layout.device == "cpu" and not gpu_choice.are_hidden(environment):
        _check_no_gpu_is_missed(candidates, site)
    answers = [[node.hardware.remote() for node in slot.nodes] for slot in candidates]
    hardware_by_group = [ray.get(of_slot) for of_slot in answers]
    all_hardware = [each for of_group in hardware_by_group for each in of_group]
    hardware = _weakest(all_hardware, layout, site)

    slots = []
    for group, slot, of_group in zip(groups, candidates, hardware_by_group, strict=True):
        if all(each.name == hardware.name for each in of_group):
            slots.append(slot)
        else:  # speeds from different devices cannot be compared
            remove_placement_group(group)
    if not slots:
        names = ", ".join(sorted({each.name for each in all_hardware}))
        raise BadInput(f"gpus: a trial of {layout.gpus} would mix devices ({names}). Give fewer.")
    return slots, hardware


def _resource_of(device: DeviceKind) -> str:
    return "GPU" if device == "cuda" else "CPU"


def _bundle(layout: Layout, site: Site) -> Resources:
    """Gives what a trial reserves on each of its nodes."""
    if site is Site.MACHINE and layout.device == "cpu":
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


def _start_nodes(group: PlacementGroup, bundle: Resources, ranks: RankEnvironment) -> list[Any]:
    """Starts an actor of `Node` in each bundle of the group."""
    nodes = []
    for index in range(group.bundle_count):
        actor = ray.remote(_NodeActor).options(
            num_cpus=bundle.get("CPU", 0),
            num_gpus=bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=index),
        )
        nodes.append(actor.remote(ranks, str(Path.cwd())))
    return nodes


def _check_no_gpu_is_missed(slots: list[Slot], site: Site) -> None:
    """An answer from CPU ranks would be of no use to someone who trains on these GPUs."""
    if any(ray.get([node.has_gpus.remote() for slot in slots for node in slot.nodes])):
        raise RunFailed(
            f"There are GPUs in {site.value}, but Ray finds none that it may use. See that `nvidia-smi` or `amd-smi` "
            f"lists them there: a container needs --gpus, and so does a Slurm job. {_WITHOUT_GPUS}"
        )


def _weakest(found: list[Hardware], layout: Layout, site: Site) -> Hardware:
    """Gives the first node's hardware, with the lowest limits among the nodes that have the same device."""
    for each in found:
        if each.device != layout.device:
            other_way = "" if site is Site.CLUSTER else f" {_WITHOUT_GPUS}"  # a cluster's GPUs cannot be hidden
            raise RunFailed(
                f"There is a GPU, but torch {each.versions['torch']} cannot use it ({each.why_no_gpu}). "
                f"Install a build of torch that suits the GPU and its driver.{other_way}"
            )
    alike = [each for each in found if each.name == found[0].name]
    values = {field: _lowest(getattr(each, field) for each in alike) for field in _LIMITS}
    values["others_bytes"] = max(each.others_bytes for each in alike)
    values |= {"count": layout.ranks_per_node, "cores_per_rank": layout.cores_per_rank}
    return found[0].model_copy(update=values)


def _lowest(values: Iterable[Any]) -> Any:
    return min((value for value in values if value is not None), default=None)


def _slot(group: PlacementGroup, layout: Layout, start_nodes: Callable[[], list[Any]]) -> Slot:
    nodes = start_nodes()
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
    cores_here = len(here) * layout.ranks_per_node * layout.threads
    return Slot(nodes, addresses, devices, cores_here, start_nodes)
