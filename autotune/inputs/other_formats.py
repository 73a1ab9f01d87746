"""Tells what a model is that has no config of transformers', and names the route that works for it."""

from pathlib import Path

from autotune.spec.data import Config
from autotune.spec.errors import SCRIPT_ROUTE

# Files that stand where config.json would: a diffusers pipeline's, PEFT's, and Meta's or Mistral's own.
OTHER_CONFIGS = ("model_index.json", "adapter_config.json", "params.json")
GGUF = (
    "is in the GGUF format, which is for inference. Give the model that it was made from, "
    "with --quantize 4bit and --lora-rank to train it quantized."
)
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx")
_LIBRARIES_BY_KEY = {
    "_diffusers_version": "diffusers",
    "_class_name": "diffusers",
    "pretrained_cfg": "timm",
    "ssm_cfg": "mamba_ssm",
    "vision_cfg": "OpenCLIP",
    "model_cfg": "OpenCLIP",
}
_MOST_SUBFOLDERS_NAMED = 3


def about_config(config: Config) -> str:
    """Says what a config without a model_type is for, as the rest of a sentence about it."""
    if "peft_type" in config:
        return _about_adapter(config)
    for key, library in _LIBRARIES_BY_KEY.items():
        if key in config:
            return f"is a {library} model, and --model builds only those of transformers. Instead, {SCRIPT_ROUTE}"
    if "zero_optimization" in config:
        return "is a DeepSpeed config. Give it as --base, and the model's config.json as --model."
    return (
        "has no 'model_type', so it is not a config of transformers'. Give the config.json of this model's "
        f"transformers version, or copy that key from there. If there is none, {SCRIPT_ROUTE}"
    )


def about_file(path: Path) -> str | None:
    """Says what a file is that holds weights, or gives None for any other."""
    suffix = path.suffix.lower()
    if suffix == ".gguf":
        return GGUF
    if suffix in _WEIGHT_SUFFIXES:
        return f"holds weights, which are never needed. Give the model's config.json. If it has none, {SCRIPT_ROUTE}"
    return None


def about_folder(folder: Path) -> str:
    """Says what a folder without a config.json holds."""
    from autotune.inputs.text.files import read_json  # here, because `--help` needs `Job` and none of the parsers

    for name in OTHER_CONFIGS:
        if (folder / name).is_file():
            return about_config(read_json(folder / name))
    if any(folder.glob("*.gguf")):
        return GGUF
    # As in an older sentence-transformers model, or a training's output with its checkpoints.
    inner = sorted(
        str(path.parent) for path in folder.glob("*/config.json") if not path.parent.name.endswith("Pooling")
    )
    if inner:
        return f"has no config.json. Give a folder that holds one: {', '.join(inner[:_MOST_SUBFOLDERS_NAMED])}."
    return f"has no config.json. Give the folder that holds one. If the model has none, {SCRIPT_ROUTE}"


def has_other_format(folder: Path) -> bool:
    """Tells whether a folder holds a model that is known not to be one of transformers'."""
    return any((folder / name).is_file() for name in OTHER_CONFIGS) or any(folder.glob("*.gguf"))


def _about_adapter(config: Config) -> str:
    options = f"--model {config.get('base_model_name_or_path') or 'BASE_MODEL'}"
    if config["peft_type"] != "LORA":
        return f"is a PEFT adapter of the kind {config['peft_type']}, and {options} has only LoRA. So {SCRIPT_ROUTE}"
    options += f" --lora-rank {config.get('r', 'N')}"
    targets = config.get("target_modules")
    if isinstance(targets, list):  # a text there is a pattern
        options += f" --lora-targets {','.join(sorted(map(str, targets)))}"
    return f"is a PEFT adapter, which has no model in it. Give its base model: {options}"
