"""Writes `tuned.py`: the settings that only code can make. It needs nothing of this package."""

from autotune.report.export.bundle import CONFIG_FILE
from autotune.report.export.winner import Winner
from autotune.spec.optimizers import CLIENT_CLASSES, as_arguments

MODULE_FILE = "tuned.py"
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}

_ADAM_MINI = """from adam_mini import Adam_mini

config = model.config.get_text_config() if hasattr(model, "config") else None
layout = {"dim": getattr(config, "hidden_size", 1), "n_heads": getattr(config, "num_attention_heads", 1)}
named = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
optimizer = Adam_mini(named, **layout, **options)
optimizer.world_size = RANKS  # it would count one node's GPUs
return optimizer"""

_CHECKPOINT_A_STACK = """import functools

from torch.utils.checkpoint import checkpoint

def size(module):
    return sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in module.parameters())

stacks = [module for module in model.modules() if isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential))]
for layer in [layer for layer in max(stacks, key=size) if size(layer)][::{every}]:
    layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)"""


def module_text(winner: Winner, *parts: str) -> str:
    head = f'''"""The tuned settings that {CONFIG_FILE} cannot hold. Written by `autotune export`."""

import json
from pathlib import Path

import torch

CONFIG_PATH = Path(__file__).with_name("{CONFIG_FILE}")
CONFIG = json.loads(CONFIG_PATH.read_text())
DTYPE = torch.{_DTYPES[winner.setup.precision]}
RANKS = {winner.setup.gpus}
MICRO_BATCH = {winner.micro_batch}  # the batch size of each rank's data loader
ACCUMULATION = {winner.accumulation}'''
    return "\n\n\n".join(filter(None, [head, *parts])) + "\n"


def function(signature: str, purpose: str, *body: str) -> str:
    lines = [f'"""{purpose}"""', *"\n".join(body).splitlines()]
    return "\n".join([f"def {signature}:", *(f"    {line}".rstrip() for line in lines)])


def loading_line(winner: Winner, target: str = "model") -> str:
    if winner.is_hugging_face:
        is_seq2seq = winner.setup.model.get("is_encoder_decoder") or "num_decoder_layers" in winner.setup.model
        return f"{target} = tuned.load_model(AutoModelFor{'Seq2SeqLM' if is_seq2seq else 'CausalLM'}, YOUR_MODEL)"
    return f"{target} = tuned.prepare_model(YOUR_MODEL)"


def load_model(winner: Winner, shards_while_loading: bool) -> str:
    """`shards_while_loading` is for frameworks that do not tell transformers about stage 3 themselves."""
    if not winner.is_hugging_face:
        return ""
    body = []
    if shards_while_loading and winner.best.knobs["zero_stage"] == 3:
        body += [
            "from transformers.integrations import HfDeepSpeedConfig\n",
            "global _sharding  # while it lives, transformers shards each weight as it loads",
            "_sharding = HfDeepSpeedConfig(CONFIG)",
        ]
    attention = f"attn_implementation={winner.attention!r}, " if winner.attention else ""
    body.append(f"return prepare_model(model_class.from_pretrained(name, {attention}dtype=DTYPE, **options))")
    return function("load_model(model_class, name, **options)", "The pretrained model, as it was tuned.", *body)


def prepare_model(winner: Winner, checkpoints: bool = True, compiles: bool = False) -> str:
    """The flags say what the framework leaves to this function."""
    body = _adapters(winner)
    if winner.is_hugging_face:
        body.insert(0, "model.config.use_cache = False")
    if winner.checkpoint_every and not winner.is_hugging_face:
        body.append(_CHECKPOINT_A_STACK.format(every=winner.checkpoint_every))
    elif winner.checkpoint_every and checkpoints:
        options = f"every_n_layers={winner.checkpoint_every}, offload={winner.offloads_activations}"
        body.append(f'model.activation_checkpointing_enable({{"use_reentrant": False}}, {options})')
    if winner.compiles and compiles:
        body.append("model.compile()")
    return function(
        "prepare_model(model)", "Applies the settings that are made on the model.", *body, "return model.train()"
    )


def _adapters(winner: Winner) -> list[str]:
    if not (lora := winner.setup.lora):
        return []
    targets = "all-linear" if lora.targets == ["all-linear"] else lora.targets or None
    return [
        'if not hasattr(model, "peft_config"):',
        "    import peft\n",
        '    task = "SEQ_2_SEQ_LM" if getattr(model.config, "is_encoder_decoder", False) else "CAUSAL_LM"',
        f"    lora = peft.LoraConfig(r={lora.rank}, target_modules={targets!r}, task_type=task)",
        "    model = peft.get_peft_model(model, lora, autocast_adapter_dtype=False)",
    ]


def optimizer_call(winner: Winner, model: str = "model") -> str:
    return f"tuned.make_optimizer({model}{'' if 'lr' in winner.client_settings else ', lr=YOUR_RATE'})"


def make_optimizer(winner: Winner) -> str:
    if not (name := winner.client_optimizer):
        return ""
    settings = {"weight_decay": 0.0} | winner.client_settings
    rate = f"lr={settings.pop('lr')!r}" if "lr" in settings else "lr"
    options = f'options = {settings!r} | {{"lr": lr}} | options'
    if name == "adam_mini":
        return function(f"make_optimizer(model, *, {rate}, **options)", "The optimizer that ran.", options, _ADAM_MINI)
    module, class_name, fixed = CLIENT_CLASSES[name]
    arguments = ", ".join([*as_arguments(fixed), "**options"])
    return function(
        f"make_optimizer(model, groups=None, *, {rate}, **options)",
        "The optimizer that ran, for your parameter groups or for all trainable parameters.",
        f"from {module} import {class_name}\n",
        options,
        f"return {class_name}(groups or [p for p in model.parameters() if p.requires_grad], {arguments})",
    )
