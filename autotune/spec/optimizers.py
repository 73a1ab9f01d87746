"""The values of the `optimizer` knob: AdamW's implementations, and the algorithms that `--optimizers` may add."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from autotune.spec.data import Config, Value
from autotune.spec.errors import BadInput, suggest
from autotune.spec.notes import Note, NoteKind


class Algorithm(NamedTuple):
    """What a user must know about one optimizer algorithm."""

    title: str
    rate_advice: str  # on the learning rate, for someone who comes from another algorithm
    package: str | None = None
    extra: str | None = None  # of this distribution, which brings the package
    takes_adams_betas: bool = False


class ClientClass(NamedTuple):
    """The class that a client passes to DeepSpeed for one value of the knob."""

    module: str
    name: str
    arguments: Config = {}  # that make it the one which the knob's value means


ADAMW = "adamw"
ADAMW_IMPLEMENTATIONS = ("adamw_torch", "adamw_torch_fused", "adamw_fused", "adamw_cpu")
ALGORITHMS = {
    "adafactor": Algorithm("Adafactor", "it has no momentum, and often needs a higher rate than AdamW"),
    "adam_mini": Algorithm(
        "Adam-mini",
        "AdamW's rate is the place to start",
        package="adam-mini",
        extra="adam-mini",
        takes_adams_betas=True,
    ),
    "adamw_8bit": Algorithm(
        "8-bit AdamW",
        "AdamW's rate is the place to start",
        package="bitsandbytes",
        extra="adamw-8bit",
        takes_adams_betas=True,
    ),
    "lion": Algorithm(
        "Lion",
        "it usually needs a rate 3 to 10 times lower than AdamW, and that much more decay",
        package="bitsandbytes",
        extra="lion",
    ),
    "muon": Algorithm("Muon", "its matrices need a far higher rate than AdamW's: set muon_lr", takes_adams_betas=True),
}
_ALL = ALGORITHMS | {ADAMW: Algorithm("AdamW", "rates do not carry over between algorithms", takes_adams_betas=True)}
CLIENT_CLASSES = {
    "adamw_torch": ClientClass("torch.optim", "AdamW"),
    "adamw_torch_fused": ClientClass("torch.optim", "AdamW", {"fused": True}),
    "adamw_fused": ClientClass("deepspeed.ops.adam", "FusedAdam"),
    "adamw_cpu": ClientClass("deepspeed.ops.adam", "DeepSpeedCPUAdam"),
    # As the Trainer has it: driven by the learning rate and its schedule.
    "adafactor": ClientClass("transformers", "Adafactor", {"scale_parameter": False, "relative_step": False}),
    "adam_mini": ClientClass("adam_mini", "Adam_mini"),
    "adamw_8bit": ClientClass("bitsandbytes.optim", "AdamW8bit"),
    "lion": ClientClass("bitsandbytes.optim", "Lion32bit"),
}
PACKAGES = sorted({algorithm.package for algorithm in ALGORITHMS.values() if algorithm.package})
# Adam-mini finds queries and keys by these names, and gives each of their heads one rate.
QUERY_KEY_NAMES = ("q_proj.weight", "k_proj.weight", "wq.weight", "wk.weight")
# And for these, it keeps all of Adam's state.
EMBEDDING_NAMES = ("embed", "embd", "wte", "lm_head.weight", "output.weight")
OPTIMIZER_KNOB = "optimizer"  # workers make the optimizer, so both sides need the knob's name


def parse_optimizers(names: list[str]) -> list[str]:
    """Checks the names that `--optimizers` gives, and drops repeats."""
    for name in names:
        if name not in _ALL:
            raise BadInput(f"'{name}' is not an optimizer that can be added. {suggest(name, _ALL)}")
    return list(dict.fromkeys(names))


def optimizer_in(candidate: Mapping[str, Value]) -> str | None:
    """Gives the candidate's optimizer, or None if the job's optimizer is not one that the knob has."""
    return str(candidate[OPTIMIZER_KNOB]) if OPTIMIZER_KNOB in candidate else None


def algorithm_of(optimizer: Value | None) -> str:
    """Names an optimizer's algorithm. A job without the knob has only one algorithm, so any name will do for it."""
    return str(optimizer) if optimizer in ALGORITHMS else ADAMW


def algorithm_in(candidate: Mapping[str, Value]) -> str:
    """Names the algorithm of the candidate's optimizer."""
    return algorithm_of(optimizer_in(candidate))


def algorithm_info(optimizer: Value | None) -> Algorithm:
    """Describes an optimizer's algorithm."""
    return _ALL[algorithm_of(optimizer)]


def as_arguments(options: Config) -> list[str]:
    """Writes options as Python's keyword arguments."""
    return [f"{key}={value!r}" for key, value in options.items()]


def install_command(optimizer: Value) -> str:
    """Gives the command that installs an optimizer's package."""
    return f'pip install ".[{algorithm_info(optimizer).extra}]"'


def why_not_installed(optimizers: Iterable[Value], versions: Mapping[str, str]) -> str | None:
    """Says which package is missing, if one is. `versions` has those that are installed."""
    for optimizer in optimizers:
        package = algorithm_info(optimizer).package
        if package and package not in versions:
            return f"{optimizer} needs the {package} package, which is not installed. Run {install_command(optimizer)}"
    return None


def change_of_algorithm(optimizer: Value | None, baseline: Value | None) -> Note | None:
    """Gives what a user must hear first about an answer that does not train with their algorithm."""
    if algorithm_of(optimizer) == algorithm_of(baseline):
        return None
    new, old = algorithm_info(optimizer), algorithm_info(baseline)
    text = (
        f"Another optimizer: {new.title} in place of {old.title}, which changes what is learned. "
        f"Its learning rate needs your attention: {new.rate_advice}."
    )
    return Note(NoteKind.OTHER_ALGORITHM, text)
