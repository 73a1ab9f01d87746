"""Everything that the tuner asks of a worker."""

from types import NoneType
from typing import cast

from autotune.spec.capabilities import Capabilities
from autotune.spec.catch import Caught
from autotune.spec.data import Config, Data
from autotune.spec.dry_run import DryRank, DryRequest
from autotune.spec.dry_script import ScriptStart
from autotune.spec.facts import Hardware, ModelFacts
from autotune.spec.task import Task
from autotune.spec.workload import Command, Factory, Launch, Lora, Survey
from autotune.worker.call import Call


class ModelRequest(Data):
    """Asks about a Hugging Face model, with its adapters if it has any."""

    model: Config
    lora: Lora | None = None
    task: Task | None = None
    seq_len: int | None = None  # within which a sample's images must fit
    generate: int | None = None


class CatchRequest(Data):
    """Asks for a command to be started, and stopped at its launch."""

    words: list[str]
    environment: dict[str, str]
    scratch: str  # a folder that is removed afterwards


class RankRequest(Data):
    """Asks a worker to be one rank of the task in a folder, such as a trial. It leaves its report there, and exits."""

    folder: str
    rendezvous: str


DESCRIBE_HARDWARE: Call[None, Hardware] = Call(
    "describe_hardware", "autotune.training.probes.hardware", NoneType, Hardware
)
PROBE_CAPABILITIES: Call[None, Capabilities] = Call(
    "probe_capabilities", "autotune.training.probes.capabilities", NoneType, Capabilities
)
PROBE_MODEL = Call("probe_model", "autotune.training.probes.model", ModelRequest, ModelFacts)
CAN_REBUILD = Call("can_rebuild", "autotune.training.probes.model", Survey, bool)
PROBE_FACTORY = Call("probe_factory", "autotune.training.probes.factory", Factory, ModelFacts)
CHECK_BASE: Call[Config, None] = Call("check_base", "autotune.training.probes.base_check", Config, NoneType)
READ_LAUNCH = Call("read_launch", "autotune.training.probes.launchers", Command, Launch)
CATCH_LAUNCH: Call[CatchRequest, Caught | None] = Call(
    "catch_launch", "autotune.launch.catch.watcher", CatchRequest, cast(type[Caught | None], Caught | None)
)
BUILD_OP: Call[str, None] = Call("build_op", "autotune.training.compat.ops", str, NoneType)
FIND_BUILT_OPS = Call("find_built_ops", "autotune.training.compat.ops", list[str], list[str])
DESCRIBE_OPS = Call("describe_ops", "autotune.training.compat.ops", Hardware, dict[str, str])
DRY_RUN = Call("dry_run", "autotune.dryrun.rank", DryRequest, DryRank)
SERVE_SCRIPT: Call[ScriptStart, None] = Call("serve_script", "autotune.dryrun.script.serve", ScriptStart, NoneType)
RUN_RANK: Call[RankRequest, None] = Call("run_rank", "autotune.training.rank", RankRequest, NoneType)
MEASURE_RANK: Call[RankRequest, None] = Call("measure_rank", "autotune.training.rank", RankRequest, NoneType)
SURVEY_RANK: Call[RankRequest, None] = Call("survey_rank", "autotune.training.rank", RankRequest, NoneType)
