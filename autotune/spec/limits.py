"""How large a job may be. Each limit is well above real use, and stops a slip from filling the machine."""

from autotune.spec.errors import BadInput

# The job
MAX_GPUS = 65_536
MAX_CPU_RANKS = 64  # each is a process with torch loaded, and all are on one machine
MAX_SEQ_LEN = 2**25  # also for the tokens that an evaluation generates
MAX_GLOBAL_BATCH = 2**24  # also for the micro batch and the accumulation, whose product it is
MAX_LORA_RANK = 65_536
MAX_IMAGES = 4096  # in one sample
MAX_IMAGE_SIDE = 32_768  # pixels
MAX_TRIALS = 1_000_000
MAX_SEED = 2**64 - 1  # torch's own
MAX_SECONDS = 100 * 365 * 86_400
MAX_BYTES = 2**60
MAX_KNOB_VALUES = 1000  # that a space lists for one knob
MAX_TRAINING_TOKENS = 10**18
MAX_PRICE = 10**9  # of a GPU hour, in any currency
MAX_COMPARED_GPUS = 64

# The model
MAX_LAYERS = 512  # Llama 3.1 405B has 126
MAX_EXPERTS = 65_536  # in one layer
MAX_HEADS = 8192
MAX_PARAMETERS = 10**14
MAX_MODULES = 500_000  # older releases of transformers build five for each expert

# Names
MAX_NAME_BYTES = 200  # a file's name may have 255, and those that we make from a name are longer than it
MAX_FILE_NAME_BYTES = 255  # Linux's own
MAX_PATH_BYTES = 4095  # Linux's own
MAX_NUMBER_LENGTH = 100  # characters of a count, a size or a duration


def check_limit(number: float, limit: int, what: str) -> None:
    """Raises `BadInput` if `number` is past `limit`. `what` names the things that it counts, such as "layers"."""
    if number > limit:
        raise BadInput(f"{_shown(number)} is past the limit of {limit:,} {what}. Check it for a slip.")


def check_length(name: str, max_bytes: int) -> None:
    """Raises `BadInput` if a name or a path is longer than `max_bytes`."""
    length = len(name.encode(errors="replace"))
    if length > max_bytes:
        raise BadInput(f"'{name[:20]}...' has {length:,} bytes, which is past the limit of {max_bytes:,}. Shorten it.")


def _shown(number: float) -> str:
    """Keeps the message short, however many digits the number has."""
    if number > 1e300:
        return "more than 1e+300"
    return f"{number:.3g}" if number >= 10**18 else f"{round(number):,}"
