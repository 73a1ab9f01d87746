"""The values that a job may leave open, chosen from its model and its hardware."""

from autotune.inputs.base.base_config import stated_precision
from autotune.inputs.job import Job
from autotune.knobs.families.offload import OFFLOADS
from autotune.spec.data import Config, get_key
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.errors import BadInput
from autotune.spec.facts import Hardware, ModelFacts, Precision
from autotune.spec.parallel import ParallelDims
from autotune.spec.units import format_size

DEFAULT_SEQ_LEN = 1024  # only a stand-in, so the answer asks for the real length
USABLE_SHARE = 0.95  # of free memory, which other processes may need some of as the run goes on


def precision_of(job: Job, base: Config, hardware: Hardware) -> Precision:
    """Gives the job's precision, else the base config's, else the device's best."""
    best = hardware.precisions[0]
    precision = job.precision or stated_precision(base) or best
    if precision not in hardware.precisions:
        raise BadInput(f"precision: {hardware.name} cannot train in {precision}. Give --precision {best}.")
    return precision


def seq_len_of(job: Job, facts: ModelFacts, has_script: bool, notes: list[str]) -> int:
    """Gives the length of the longest sequence. What it assumes is added to `notes`."""
    if facts.batch_length:
        return _seq_len_of_batches(job, facts.batch_length, notes)
    max_len = facts.max_positions
    if not job.seq_len:
        seq_len = min(DEFAULT_SEQ_LEN, max_len or DEFAULT_SEQ_LEN)
        notes.append(f"The sequence length is {seq_len}. Give --seq-len with your longest.")
        return seq_len
    if max_len and facts.positions_are_learned and job.seq_len > max_len:
        raise BadInput(
            f"seq_len: this model has no position past {max_len}. The nearest to {job.seq_len} is {max_len}."
        )
    if job.seq_len < 2 and not has_script:
        raise BadInput("seq_len: a language model needs two tokens to learn from. The nearest is 2.")
    return job.seq_len


def _seq_len_of_batches(job: Job, batch_length: int, notes: list[str]) -> int:
    has_tokens = batch_length > 1
    if has_tokens and job.seq_len not in (None, batch_length):
        raise BadInput(f"seq_len: batches gives {batch_length} tokens a row. Leave seq_len out.")
    seq_len = job.seq_len or batch_length
    if seq_len == 1:
        notes.append("The batches hold no tokens, so a sample counts as one.")
    return seq_len


def memory_limit_of(job: Job, hardware: Hardware, dims: ParallelDims, notes: list[str]) -> int | None:
    """Gives the limit on one rank's device memory. If it is less than the job asks for, `notes` is told."""
    free = hardware.free_bytes
    if hardware.device == "cpu":  # its ranks share the host's memory
        return job.memory or _usable((free or 0) // dims.ranks)
    if free is None:  # the GPU is only assumed
        assumed_size = job.gpu.memory if job.gpu else None
        return job.memory or assumed_size
    if job.memory and free and job.memory > free:
        notes.append(f"{hardware.name} has only {format_size(free)} free, so the limit is lower than --memory.")
        return _usable(free)
    return job.memory or _usable(free)


def host_memory_limit_of(job: Job, hardware: Hardware, notes: list[str]) -> int | None:
    """Gives the limit on one node's memory. If it is less than the job asks for, `notes` is told."""
    free = hardware.host_free_bytes
    if job.host_memory and free and job.host_memory > free:
        notes.append(f"The host has only {format_size(free)} free, so the limit is lower than --host-memory.")
        return _usable(free)
    return job.host_memory or _usable(free)


def nvme_path_of(job: Job, base: Config) -> str | None:
    """Gives the job's folder for NVMe offload, else the first that the base config names."""
    if job.nvme_path:
        return job.nvme_path
    for knob in OFFLOADS:
        path: str | None = get_key(base, f"{ZERO}.{knob.name}.nvme_path")
        if path:
            return path
    return None


def _usable(free_bytes: int | None) -> int | None:
    return int(free_bytes * USABLE_SHARE) if free_bytes else None
