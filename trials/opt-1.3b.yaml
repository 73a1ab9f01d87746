# OPT-1.3B in fp32 on 8 cards of 10 GB. Sharding the optimizer alone (stage 1) runs out of memory.
#   autotune estimate trials/opt-1.3b.yaml    why
#   autotune plan trials/opt-1.3b.yaml        what fits
model:
  model_type: opt
  hidden_size: 2048
  ffn_dim: 8192
  num_hidden_layers: 24
  num_attention_heads: 32
  word_embed_proj_dim: 2048
  vocab_size: 50272
  max_position_embeddings: 2048
  do_layer_norm_before: true
  tie_word_embeddings: true
precision: fp32
gpus: 8
base:
  zero_optimization:
    stage: 1
# The make of the card, the length and the batch are assumed.
gpu: RTX-3080
seq_len: 512
global_batch: 32
space:
  knobs:
    zero_stage: [1, 2, 3]
    micro_batch: auto
    max_live_parameters: [2 layers, 1e9]
    max_reuse_distance: [0]
    reduce_bucket_size: [layer]
    checkpointing: [false, true]
    optimizer: [adamw_torch_fused]
trials: 8
