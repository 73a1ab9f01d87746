"""Holds the chunked loss, and then sequence parallelism too, to the plain loss of every model that is offered them.

Usage: torchrun --nproc_per_node 2 benchmarks/model_families.py

Each causal language model of transformers is built tiny, with a sliding window where it can have one, and gets one
batch with padding on the left. One that cannot be built or run at that size is passed over.
"""

import contextlib
import logging
import os
from collections import Counter

import torch
import torch.distributed as dist
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from autotune.training import learning
from autotune.training.layers import count_parameters
from autotune.training.models.architecture import model_class_and_config
from autotune.training.patches.registry import PATCHES

KNOBS = {"loss_kernel": "chunked", "sequence_parallel": 2}
SAME_WITHIN = 1e-5
MAX_PARAMETERS = 20_000_000  # a larger one has a size under a name that is not below
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 128}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
LATENT_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WHERE_KNOWN = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "ffn_dim"), 16),
    **dict.fromkeys(("n_group", "topk_group", "max_window_layers"), 1),
    "num_experts_per_tok": 2,
    "sliding_window": 5,
    "use_sliding_window": True,
}


def tiny_model(model_type):
    defaults = transformers.CONFIG_MAPPING[model_type]().to_dict()
    assert "text_config" not in defaults
    content = SIZES | TOKENS | (LATENT_HEADS if "kv_lora_rank" in defaults else HEADS)
    content |= {key: value for key, value in WHERE_KNOWN.items() if key in defaults}
    model_class, config = model_class_and_config(content | {"model_type": model_type})
    learning.switch_off_randomness(config)
    with torch.device("meta"):
        assert count_parameters(model_class._from_config(config)) < MAX_PARAMETERS
    torch.manual_seed(0)
    model = model_class._from_config(config).train()
    learning.switch_off_dropout(model)
    learning.seed_by_name(model)
    return model


def loss_of(model):
    torch.manual_seed(1)
    tokens = torch.randint(3, SIZES["vocab_size"], (2, 15))
    mask, labels = torch.ones_like(tokens), tokens.clone()
    mask[0, :4] = 0
    labels[0, :5] = -100
    return model(input_ids=tokens, attention_mask=mask, labels=labels, use_cache=False).loss.item()


def is_offered(model, name):
    refusals = PATCHES[name].refusals(model)
    cannot_split = name == "sequence_parallel" and model.config._attn_implementation == "eager"
    return not cannot_split and name not in refusals and f"{name}={KNOBS[name]}" not in refusals


def main():
    logging.disable(logging.CRITICAL)
    dist.init_process_group("gloo")
    agreeing, differing = Counter(), []
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        plain = None
        with contextlib.suppress(Exception):
            model = tiny_model(model_type)
            plain = loss_of(model)
        for name in [name for name in KNOBS if plain and is_offered(model, name)]:
            PATCHES[name].apply(model, KNOBS)
            if abs(loss_of(model) / plain - 1) < SAME_WITHIN:
                agreeing[name] += 1
            else:
                differing.append(f"{model_type} with {name}")
    if dist.get_rank() == 0:
        print(f"Model types that agree: {dict(agreeing)}. Those that differ: {differing or 'none'}.", flush=True)
    os._exit(bool(differing))  # gloo can abort in an ordinary exit


if __name__ == "__main__":
    main()
