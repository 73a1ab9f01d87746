"""Predicts an optimizer step's time from counted work and a card's rates. No constant is fitted to measurements."""

from autotune.spec.cards import Card
from autotune.spec.data import Candidate
from autotune.spec.estimate import Work
from autotune.spec.setup import Setup

_SHARE_OF_PEAK = 0.7  # that kernels and links reach, of their rated speed
_SECONDS_PER_OPERATION = 5e-6  # for Python and torch to issue one
_SECONDS_PER_COLLECTIVE = 100e-6
_HOST_GB_PER_S = 100  # of a node's memory, shared by its ranks
_HIDDEN_BY_OVERLAP = 0.5  # of communication, as far as there is computation to hide it behind
_REDUCING_IN_STAGE_3 = 1 / 3  # of communication: a parameter is gathered twice for each reduction of its gradient

PARTS = ("matmuls", "memory_traffic", "issuing", "collective_latency", "communication", "host_transfers", "host_work")


def predict_seconds(steps: list[tuple[Work, int]], update: Work, setup: Setup, knobs: Candidate) -> dict[str, float]:
    """`steps` are the kinds of micro step, each with its count."""
    overlapping = 0.0 if setup.on_cpu else _overlapping_share(knobs)
    stretches = [_stretch(work * count, setup, setup.card, overlapping) for work, count in steps]
    stretches.append(_stretch(update, setup, setup.card, overlapping=0.0))
    return {part: sum(seconds) for part, *seconds in zip(PARTS, *stretches, strict=True)}


def _overlapping_share(knobs: Candidate) -> float:
    """Of communication. A parameter that is not prefetched is gathered while the computation waits for it."""
    if not knobs.get("overlap_comm"):
        return 0.0
    prefetches = knobs.get("prefetch_bucket_size") != 0 and knobs.get("max_live_parameters") != 0
    return 1.0 if prefetches else _REDUCING_IN_STAGE_3


def _stretch(work: Work, setup: Setup, card: Card, overlapping: float) -> tuple[float, ...]:
    def at(gb_per_s: float, size: int) -> float:
        return size / (gb_per_s * 1e9 * _SHARE_OF_PEAK)

    tflops = (card.fp32_tflops or card.tflops / 8) if setup.precision == "fp32" else card.tflops
    # Small batches leave a matrix product waiting for its weights, so its traffic counts too.
    matmuls = work.flops / (tflops * 1e12 * _SHARE_OF_PEAK) + at(card.memory_gb_per_s, work.matmul_bytes)
    traffic = at(card.memory_gb_per_s, work.bytes_moved)
    issuing = work.operations * _SECONDS_PER_OPERATION
    if not setup.on_cpu:  # a GPU works while the next operations are issued
        issuing = max(0.0, issuing - matmuls - traffic)
    link = card.link_gb_per_s
    if setup.gpus > card.per_node:
        link = min(link, card.network_gb_per_s * card.per_node)
    communication = at(link, work.collective_bytes)
    communication -= _HIDDEN_BY_OVERLAP * min(overlapping * communication, matmuls + traffic + issuing)
    return (
        matmuls,
        traffic,
        issuing,
        work.collectives * _SECONDS_PER_COLLECTIVE,
        communication,
        at(card.host_gb_per_s, work.host_transfer_bytes),
        at(_HOST_GB_PER_S / setup.ranks_per_node, work.host_bytes),
    )
