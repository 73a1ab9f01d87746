"""Gives a script the models that it asks for, without reading or downloading their weights."""

import copy
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

import torch

from autotune.spec.data import Config
from autotune.spec.task import Task
from autotune.training.compat.patching import wrap
from autotune.training.compat.transformers_api import dtype_argument
from autotune.training.workloads.script.frameworks import Args, Original

_NAME = "pretrained_model_name_or_path"
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_TELL_MODELS_APART = ("model_type", "hidden_size", "num_hidden_layers")
_KERNEL_OPTIONS = ("attn_implementation", "experts_implementation")
_WEIGHT_FILES = ["*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.ckpt", "*.onnx", "*.h5", "*.msgpack"]


class Weights:
    """Takes the place of `from_pretrained`, in transformers and in diffusers."""

    def __init__(self, device_name: Callable[[], str]) -> None:
        self.has_built_a_miniature = False
        self._device_name = device_name
        self._whole: Config = {}
        self._miniature: Config = {}
        wrap("transformers.modeling_utils", "PreTrainedModel.from_pretrained", self._transformers_model)
        wrap("diffusers.models.modeling_utils", "ModelMixin.from_pretrained", self._diffusers_model)
        wrap("huggingface_hub._snapshot_download", "snapshot_download", _without_weights)
        wrap("modelscope.hub.snapshot_download", "snapshot_download", _without_weights)

    def build_in_miniature(self, whole: Config, miniature: Config) -> None:
        """Has the model of the config `whole` built from the other from now on."""

        def keep_the_vocabulary(resize: Original, model: Any, args: Args, kwargs: Config) -> Any:
            return model.get_input_embeddings()  # scripts would bring it up to their tokenizer's

        self._whole, self._miniature = whole, miniature
        wrap("transformers.modeling_utils", "PreTrainedModel.resize_token_embeddings", keep_the_vocabulary)

    def _transformers_model(self, load: Original, model_class: Any, args: Args, kwargs: Config) -> Any:
        from transformers.integrations import is_deepspeed_zero3_enabled

        from autotune.training.models.architecture import as_loaded
        from autotune.training.models.building import new_model

        options = dict(kwargs)
        name, *_ = args or [options.pop(_NAME)]
        dtypes = [options.pop(key, None) for key in ("dtype", "torch_dtype")]
        quantization = _quantization_of(options)
        device_map = options.pop("device_map", None)
        if device_map is not None and is_deepspeed_zero3_enabled():  # as transformers would
            raise ValueError("DeepSpeed Zero-3 is not compatible with passing a `device_map`.")
        gives_information = options.pop("output_loading_info", False)
        chosen: Config = {key: options.pop(key) for key in _KERNEL_OPTIONS if key in options}
        config, stored, others = _config_of(model_class, name, options)
        if self._miniature:
            config = _in_miniature(config, self._whole, self._miniature)
            self.has_built_a_miniature = True
        if quantization and not getattr(config, "quantization_config", None):  # a checkpoint's own format holds
            config.quantization_config = quantization
        config.name_or_path = name

        own_arguments = inspect.signature(model_class.__init__).parameters
        chosen |= {key: value for key, value in others.items() if key in own_arguments}
        chosen[dtype_argument()] = _dtype_of(dtypes[0] or dtypes[1], config)
        if getattr(config, "tie_word_embeddings", False):
            model_class = as_loaded(model_class, stored)
        model = new_model(model_class, config, Task(), **chosen).eval()
        if device_map and not _is_on_the_host(device_map):
            torch.nn.Module.to(model, self._device_name())
        return (model, {"missing_keys": [], "unexpected_keys": []}) if gives_information else model

    def _diffusers_model(self, load: Original, model_class: Any, args: Args, kwargs: Config) -> Any:
        hub_options = {key: kwargs[key] for key in _HUB_OPTIONS if key in kwargs}
        config = model_class.load_config(args[0] if args else kwargs[_NAME], **hub_options)
        if kwargs.get("quantization_config") or config.get("quantization_config"):
            raise NotImplementedError("quantized models of diffusers cannot be dry-run")
        model = model_class.from_config(config)
        dtype = kwargs.get("dtype") or kwargs.get("torch_dtype")
        return (torch.nn.Module.to(model, dtype) if dtype else model).eval()


def _config_of(model_class: Any, name: Any, options: Config) -> tuple[Any, Config, Config]:
    """Gives the model's config, the contents of its file, and the options that are not the config's."""
    from transformers import PretrainedConfig

    hub_options = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    given = options.pop("config", None)
    stored = PretrainedConfig.get_config_dict(name, **hub_options)[0] if name else {}
    if isinstance(given, PretrainedConfig):
        return copy.deepcopy(given), stored, options
    config_class = model_class.config_class
    config, others = config_class.from_pretrained(given or name, return_unused_kwargs=True, **hub_options, **options)
    return config, stored, others


def _quantization_of(options: Config) -> Any:
    """Takes the quantization out of the options. Before version 5, transformers also took its fields one by one."""
    from transformers import BitsAndBytesConfig

    fields = {key: options.pop(key) for key in list(options) if key.startswith(("load_in_", "bnb_4bit_", "llm_int8_"))}
    given = options.pop("quantization_config", None)
    return BitsAndBytesConfig(**fields) if fields.get("load_in_4bit") or fields.get("load_in_8bit") else given


def _in_miniature(config: Any, whole: Config, miniature: Config) -> Any:
    from autotune.training.models.config import read_config

    own, surveyed = config.get_text_config(), read_config(whole, None).get_text_config()
    if any(getattr(own, key, None) != getattr(surveyed, key, None) for key in _TELL_MODELS_APART):
        raise RuntimeError("the script has a second model of another size, so it has no miniature")
    small = read_config(miniature, None)
    small._attn_implementation = config._attn_implementation
    return small


def _dtype_of(wanted: Any, config: Any) -> Any:
    """From version 5 on, transformers loads a model in its stored precision unless it is told otherwise."""
    loads_as_stored = importlib.util.find_spec("transformers.core_model_loading") is not None
    if wanted == "auto" or (wanted is None and loads_as_stored):
        wanted = getattr(config, dtype_argument(), None)
    if isinstance(wanted, dict):  # by the parts of the model
        wanted = wanted.get("")
    return getattr(torch, wanted) if isinstance(wanted, str) else wanted or torch.float32


def _is_on_the_host(device_map: Any) -> bool:
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    return all(str(place) in ("cpu", "meta", "disk") for place in places)


def _without_weights(download: Original, _: object, args: Args, kwargs: Config) -> Any:
    if kwargs.get("repo_type") not in (None, "model"):
        return download(*args, **kwargs)
    kwargs.pop("local_dir", None)  # the user's training would take a folder without weights for the whole model
    ignored = kwargs.get("ignore_patterns") or []
    ignored = [ignored] if isinstance(ignored, str) else ignored
    return download(*args, **kwargs | {"ignore_patterns": [*ignored, *_WEIGHT_FILES]})
