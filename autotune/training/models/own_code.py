"""Loads a model's own code, as transformers does under `trust_remote_code`."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import transformers
from transformers import dynamic_module_utils
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

from autotune.spec.errors import SCRIPT_ROUTE, BadInput
from autotune.spec.own_code import AUTO_CONFIG, CodeReference, code_references
from autotune.training.compat.patching import replace
from autotune.training.models.kinds import Kind, kind_by_name

# Where `architectures` names none of the classes, as ChatGLM's does not, the first of these that it has is taken.
_USUAL_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForSeq2SeqLM", "AutoModel")
_MAX_CAUSE_LENGTH = 300
OTHER_ROUTES = f"Name the environment that it trains in by --python, or {SCRIPT_ROUTE}"


def model_class(config: Any, place: str) -> Any:
    """Gives the class in `auto_map` that `architectures` names, or None if the map has no model."""
    references = code_references(getattr(config, "auto_map", None))
    references.pop(AUTO_CONFIG, None)
    if not references:
        return None
    auto_class = _auto_class_for(str((config.architectures or [""])[0]), references)
    found = add_generation_mixin_to_remote_model(load_class(references[auto_class], place))
    found._auto_class = auto_class  # as transformers marks it; this tells what kind of model it is
    return found


def load_class(reference: CodeReference, place: str) -> Any:
    """Imports a class from the folder or the Hub id `place`, unless the reference names another."""
    source = reference.repository or place
    file = f"{reference.module}.py"
    if Path(source).is_absolute() and not Path(source, file).is_file():
        raise BadInput(f"its own code is missing: {source} has no {file}. Copy it there, or give the model's Hub id.")
    _keep_from_asking_and_downloading()
    load = functools.partial(
        dynamic_module_utils.get_class_from_dynamic_module, f"{reference.module}.{reference.name}", source
    )
    try:
        with contextlib.suppress(OSError):  # a copy in the cache is used without asking, as the config's is
            return load(local_files_only=True)
        return load()
    except OSError as error:
        cause = _in_short(error)
        raise BadInput(f"its own code cannot be read from '{source}' ({cause}). Give a folder with it.") from None
    except Exception as error:  # whatever that code raises as it is imported
        version = transformers.__version__
        cause = _in_short(error)
        raise BadInput(f"its {file} fails to import with transformers {version} ({cause}). {OTHER_ROUTES}") from None


def _auto_class_for(architecture: str, references: dict[str, CodeReference]) -> str:
    by_name = [auto_class for auto_class, reference in references.items() if reference.name == architecture]
    by_head = [auto_class for auto_class in references if _has_head(architecture, auto_class)]
    if not (by_name or by_head) and kind_by_name(architecture) not in (None, Kind.CAUSAL):
        raise BadInput(
            f"its auto_map has no class with the head of {architecture}, which `architectures` names. "
            "Add that class to the auto_map, or leave out --trust-remote-code if transformers has it."
        )
    choices = by_name or by_head or list(references)
    return next((auto_class for auto_class in _USUAL_AUTO_CLASSES if auto_class in choices), choices[0])


def _has_head(architecture: str, auto_class: str) -> bool:
    head = auto_class.removeprefix("AutoModel")
    return bool(head) and architecture.endswith(head)


@functools.cache
def _keep_from_asking_and_downloading() -> None:
    """A model's code may load another model, which would ask at the terminal or fetch its weights."""

    def refuse(_: type, name: object = "", *arguments: object, **options: object) -> None:
        raise BadInput(f"its own code loads the weights of '{name}', which --model never does. Instead, {SCRIPT_ROUTE}")

    replace(dynamic_module_utils, "TIME_OUT_REMOTE_CODE", 0)  # with no time to answer, it raises and does not ask
    replace(transformers.PreTrainedModel, "from_pretrained", classmethod(refuse))


def _in_short(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:_MAX_CAUSE_LENGTH].rstrip('.')}"
