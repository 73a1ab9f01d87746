# Llama-2 70B on 16 A100. The stock ZeRO-3 config runs out of memory, and without offload little else fits.
model:
  model_type: llama
  hidden_size: 8192
  intermediate_size: 28672
  num_hidden_layers: 80
  num_attention_heads: 64
  num_key_value_heads: 8
  max_position_embeddings: 4096
gpu: A100-80GB
gpus: 16
seq_len: 2048
global_batch: 64
space:
  knobs:
    zero_stage: [1, 2, 3]
    micro_batch: [1, 2, 4]
    prefetch_bucket_size: [60397977, 855654400]
    max_live_parameters: [1000000000, 1711308800]
    max_reuse_distance: [0, 1000000000]
    sub_group_size: [269440032, 1000000000]
    offload_optimizer: [none, cpu]
    checkpointing: [false, 2, true]
    compile: auto
