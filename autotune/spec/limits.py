"""How large a job may be. Each limit is well above real use, and stops a slip from filling the machine."""

from autotune.spec.errors import BadInput

# The job
MAX_GPUS = 65_536
MAX_CPU_RANKS = 64  # each is a process with torch loaded, and all are on one machine
MAX_SEQ_LEN = 2**25  # also for the tokens that an evaluation generates
MAX_GLOBAL_BATCH = 2**24  # also for the micro batch and the accumulation, whose product it is
MAX_LORA_RANK = 65_536
MAX_TRIALS = 1_000_000
MAX_SEED = 2**63 - 1  # torch's seeds have 64 bits, and each rank adds to ours
MAX_SECONDS = 10 * 365 * 86_400
MAX_BYTES = 2**60

# The model
MAX_LAYERS = 1024
MAX_EXPERTS = 8192  # in one layer
MAX_HEADS = 8192
MAX_PARAMETERS = 10**14

# Names
MAX_NAME_BYTES = 200  # a file's name may have 255, and those that we make from a name are longer than it
MAX_PATH_BYTES = 4095  # Linux's own


def check_limit(number: float, limit: int, what: str) -> None:
    """Raises `BadInput` if `number` is past `limit`. `what` names the things that it counts, such as "layers"."""
    if number > limit:
        raise BadInput(f"{_shown(number)} is past the limit of {limit:,} {what}. Check it for a slip.")


def _shown(number: float) -> str:
    """Keeps the message short, however many digits the number has."""
    if number > 10**300:
        return "a number of over 300 digits"
    return f"{number:.3g}" if number >= 10**18 else f"{round(number):,}"
