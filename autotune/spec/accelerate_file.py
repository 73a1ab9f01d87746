"""Accelerate's launch config, as the DeepSpeed config that `accelerate launch` would train with."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune.spec.data import Config, get_key, set_key
from autotune.spec.deepspeed_keys import ZERO, nearest_key
from autotune.spec.document import Document
from autotune.spec.errors import BadInput, suggest
from autotune.spec.files import read_json_or_yaml

_SECTION = "deepspeed_config"
_FILE = f"{_SECTION}.deepspeed_config_file"
_SETTINGS = {  # each one's key in a DeepSpeed config, and Accelerate's default
    "gradient_accumulation_steps": ("gradient_accumulation_steps", "auto"),
    "gradient_clipping": ("gradient_clipping", "auto"),
    "zero_stage": (f"{ZERO}.stage", 2),
    "offload_optimizer_device": (f"{ZERO}.offload_optimizer.device", "none"),
    "offload_optimizer_nvme_path": (f"{ZERO}.offload_optimizer.nvme_path", None),
    "offload_param_device": (f"{ZERO}.offload_param.device", "none"),
    "offload_param_nvme_path": (f"{ZERO}.offload_param.nvme_path", None),
    "zero3_save_16bit_model": (f"{ZERO}.stage3_gather_16bit_weights_on_model_save", False),
}
_OTHER_SETTINGS = (
    "deepspeed_config_file",
    "deepspeed_exclusion_filter",
    "deepspeed_hostfile",
    "deepspeed_inclusion_filter",
    "deepspeed_moe_layer_cls_names",
    "deepspeed_multinode_launcher",
    "zero3_init_flag",
)
_PRECISIONS = ("no", "bf16", "fp16", "fp8")


def is_accelerate_config(content: Config) -> bool:
    return any(key in content for key in ("distributed_type", "compute_environment", _SECTION))


def deepspeed_config_of(launch: Document) -> tuple[Document, list[str]]:
    """With its keys placed in the files that they came from, and the warnings about the launch config."""
    settings = _settings(launch)
    if "deepspeed_config_file" in settings:
        config = _linked_config(launch, str(settings["deepspeed_config_file"]))
    else:
        config = _default_config(launch.name)
    for name, (key, _) in _SETTINGS.items():
        if name in settings:
            _put(config, key, settings[name], launch, f"{_SECTION}.{name}")
    if classes := settings.get("deepspeed_moe_layer_cls_names"):
        names = [name.strip() for name in str(classes).split(",")]
        _put(config, f"{ZERO}.leaf_module.classes", names, launch, f"{_SECTION}.deepspeed_moe_layer_cls_names")
    _put_precision(config, launch, is_inline="deepspeed_config_file" not in settings)
    return config, list(_warnings(launch, settings))


def _settings(launch: Document) -> Config:
    kind = launch.content.get("distributed_type")
    if str(kind).strip().upper() != "DEEPSPEED":
        said = "is missing" if kind is None else f"is {kind or 'NO'}"  # YAML reads NO as false
        fix = "Give one with DEEPSPEED, or leave --base out to start from the stock config"
        raise BadInput(launch.about("distributed_type", f"{said}, so this Accelerate config has no DeepSpeed. {fix}."))
    settings = launch.content.get(_SECTION) or {}
    if not isinstance(settings, dict):
        raise BadInput(launch.about(_SECTION, "must hold keys. For a file, write deepspeed_config_file: under it."))
    unset = (None, "none", "None")
    return {str(name): value for name, value in settings.items() if value not in unset}


def _default_config(name: str) -> Document:
    config: Config = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}
    for key, default in _SETTINGS.values():
        if default is not None:
            set_key(config, key, default)
    return Document(name, config)


def _linked_config(launch: Document, link: str) -> Document:
    # Accelerate looks from the working folder, which need not be the one that the tuner starts in.
    paths = list(dict.fromkeys([Path(link).expanduser(), Path(launch.name).parent / link]))
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        cause = f"'{link}' is neither in the working folder nor beside this file"
        raise BadInput(launch.about(_FILE, f"{cause}. Correct the path, or give that file as --base."))
    linked = read_json_or_yaml(path)
    if is_accelerate_config(linked.content):
        raise BadInput(launch.about(_FILE, f"'{link}' is another Accelerate config. Name a DeepSpeed config."))
    config = {"gradient_accumulation_steps": 1} | copy.deepcopy(linked.content)
    return Document(linked.name, config, dict(linked.places))


def _put(config: Document, key: str, value: Any, launch: Document, source: str) -> None:
    present = get_key(config.content, key)
    if key in config.places and present not in (None, "auto"):
        if str(value).lower() not in (str(present).lower(), "auto") and value != present:
            raise BadInput(launch.about(source, f"disagrees with {key} in {config.place(key)}. Keep one."))
        return
    try:
        set_key(config.content, key, value)
    except (AttributeError, TypeError):
        raise BadInput(launch.about(source, f"has no section to go in: see {config.place(key)}. Keep one.")) from None
    config.places[key] = launch.place(source)


def _precision(launch: Document) -> str | None:
    given = launch.content.get("mixed_precision")
    precision = "no" if given is False else str(given).strip().lower()  # YAML reads no as false
    if given is not None and precision not in _PRECISIONS:
        raise BadInput(launch.about("mixed_precision", f"'{given}' is not a precision. {suggest(given, _PRECISIONS)}"))
    return None if given is None else precision


def _put_precision(config: Document, launch: Document, is_inline: bool) -> None:
    precision = _precision(launch)
    if precision is None and not is_inline:
        return
    if precision == "fp16":
        config.content.setdefault("fp16", {"auto_cast": True})
    for name, is_on in {"bf16": precision in ("bf16", "fp8"), "fp16": precision == "fp16"}.items():
        section = "bfloat16" if name == "bf16" and "bfloat16" in config.content else name
        _put(config, f"{section}.enabled", is_on, launch, "mixed_precision")


def _warnings(launch: Document, settings: Config) -> Iterator[str]:
    content, is_linked = launch.content, "deepspeed_config_file" in settings
    if ranks := content.get("num_processes"):
        yield launch.about("num_processes", f"is not taken as the number of ranks. To match it, give --gpus {ranks}.")
    known = [*_SETTINGS, *_OTHER_SETTINGS]
    for name in settings:
        if name not in known:
            advice = f" Did you mean '{meant}'?" if (meant := nearest_key(name, known)) else ""
            yield launch.about(f"{_SECTION}.{name}", f"is not one of Accelerate's DeepSpeed settings.{advice}")
    for name in content:
        if name != (meant := nearest_key(str(name), ("mixed_precision", _SECTION, "num_processes"))) and meant:
            yield launch.about(str(name), f"Accelerate does not know this key. Did you mean '{meant}'?")
    precision = _precision(launch)
    beside = [name for name in settings if name in _SETTINGS] + ["mixed_precision"] * (precision is not None)
    if is_linked and beside:
        yield launch.about(_FILE, f"Accelerate refuses it together with {', '.join(beside)}. Here both are read.")
    if precision is None and not is_linked:
        yield launch.about("mixed_precision", "is missing, which means fp32. Give --precision for another.")
    if precision == "fp8":
        yield launch.about("mixed_precision", "only the bf16 that DeepSpeed sees of fp8 is tuned.")
    if content.get("parallelism_config"):
        yield launch.about("parallelism_config", "is not read: only data parallelism is tuned.")
