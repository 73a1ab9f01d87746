"""The small built-in job of a bare `autotune run`, and of `doctor`. It needs no network."""

from autotune.spec.data import Config

MODEL: Config = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 688,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "vocab_size": 4096,
}
JOB: Config = {"model": MODEL, "seq_len": 128, "space": "quick", "trials": 6}
