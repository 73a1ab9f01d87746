# mt0-xxl in fp32 on 8 cards of 48 GB, with 150 GB of host memory. Evaluation generates 513 tokens.
# The base is the stock Hugging Face ZeRO-3 config, and the baseline is the slow workaround that made it fit.
#   autotune estimate trials/mt0-xxl.yaml    the workaround
#   autotune plan trials/mt0-xxl.yaml        a faster config, and which knobs matter
# docs/cases.md has the command for the usual config, which does not fit.
model:
  model_type: mt5
  d_model: 4096
  d_ff: 10240
  d_kv: 64
  num_layers: 24
  num_decoder_layers: 24
  num_heads: 64
  vocab_size: 250112
  feed_forward_proj: gated-gelu
  tie_word_embeddings: false
  is_encoder_decoder: true
  decoder_start_token_id: 0
  pad_token_id: 0
  eos_token_id: 1
precision: fp32
gpus: 8
host_memory: 150GB
generate: 513
baseline:
  prefetch_bucket_size: 0
  max_live_parameters: 0
  max_reuse_distance: 0
  optimizer: adafactor
  checkpointing: true
# The make of the card, the length (of source and target alike) and the batch are assumed.
gpu: RTX-A6000
seq_len: 512
global_batch: 32
space:
  knobs:
    micro_batch: auto
    prefetch_bucket_size: [0, layer]
    max_live_parameters: [0, 1e9]
    max_reuse_distance: [0, 1e9]
    checkpointing: [false, true]
trials: 5
