"""Where a run takes its devices from."""

import enum
from collections.abc import Mapping

from autotune.launch import slurm
from autotune.spec.errors import BadInput
from autotune.spec.limits import MAX_CPU_RANKS


class Site(enum.Enum):
    """A site's value is what messages call it."""

    MACHINE = "this machine"  # under a private Ray
    ALLOCATION = "the Slurm allocation"  # with other nodes than this machine, under a private Ray that spans them
    CLUSTER = "the cluster"  # someone else's Ray, which we join


def site_of(ray_address: str | None, environment: Mapping[str, str]) -> Site:
    """Gives the site of a run that is started with these variables."""
    if ray_address:
        return Site.CLUSTER
    if slurm.has_other_nodes(environment) and not slurm.why_not_all_nodes(environment):
        return Site.ALLOCATION
    return Site.MACHINE


def note_on_slurm(ray_address: str | None, environment: Mapping[str, str]) -> str | None:
    """Tells someone whose allocation has other nodes whether the run uses them."""
    if ray_address or not slurm.has_other_nodes(environment):
        return None
    reason = slurm.why_not_all_nodes(environment)
    if reason:
        return f"Only this machine is used, and not the allocation's other nodes, because {reason}."
    return f"Starting Ray on the allocation's {slurm.allocated_nodes(environment)} node(s)."


def check_ranks(ranks: int | None, site: Site) -> None:
    """Raises `BadInput` if that many ranks would fill this machine. On several nodes, their devices are the limit."""
    if site is Site.MACHINE and ranks and ranks > MAX_CPU_RANKS:
        raise BadInput(
            f"gpus: {ranks:,} is past the limit of {MAX_CPU_RANKS} ranks on one machine. Give fewer, give a cluster "
            "with --ray-address, or use `autotune plan` for GPUs that you do not have at hand."
        )
