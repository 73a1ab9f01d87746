"""Has DeepSpeed itself read the base config."""

import copy

from deepspeed.runtime.config import DeepSpeedConfig
from pydantic import ValidationError

from autotune.spec.base_config import BATCH_KEYS
from autotune.spec.data import Config
from autotune.spec.errors import BadInput, suggest


def check_base(base: Config) -> None:
    """Lets DeepSpeed itself read the config, so that what it refuses costs no trial."""
    config = {key: value for key, value in copy.deepcopy(base).items() if key not in BATCH_KEYS}
    try:
        DeepSpeedConfig(config | {"train_batch_size": 1})
    except ValidationError as error:
        raise BadInput(_first_problem(error)) from None
    except Exception as error:
        raise BadInput(f"DeepSpeed refuses it: {' '.join(str(error).split())}") from None


def _first_problem(error: ValidationError) -> str:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    first = error.errors()[0]
    is_zero = error.title == DeepSpeedZeroConfig.__name__
    key = ".".join(map(str, ("zero_optimization", *first["loc"]) if is_zero else first["loc"]))
    if first["type"] != "extra_forbidden":
        return f"{key}: {first['msg']}, not '{first['input']}'."
    known = [field.alias or name for name, field in DeepSpeedZeroConfig.model_fields.items()]
    hint = suggest(first["loc"][-1], known) if is_zero and len(first["loc"]) == 1 else ""
    return f"{key}: DeepSpeed has no such key. {hint if hint.startswith('Did') else 'Remove it.'}"
