time: 1h
defaults:
  model:
    model_type: llama
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 1
    num_attention_heads: 4
    vocab_size: 512
  seq_len: 32
  global_batch: 1
  gpus: 1
  precision: fp32
  memory: 1GiB
  host_memory: 16GiB
  trials: 1
  space:
    knobs: {}
jobs:
- name: short
- name: long
  seq_len: 64
out: runs/sweep
