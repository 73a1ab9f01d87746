# Qwen2-0.5B with Adam-mini under ZeRO-3 on 4 GPUs. It cannot run: 4 ranks do not divide 14 heads and 2 key-value heads.
#   autotune estimate trials/qwen2-adam-mini.yaml            says so, and names what works
#   autotune estimate trials/qwen2-adam-mini.yaml --gpus 2   the same config, on a number of ranks that works
#   autotune plan trials/qwen2-adam-mini.yaml                ranks the configs that keep Adam-mini and the 4 GPUs
model:
  model_type: qwen2
  hidden_size: 896
  intermediate_size: 4864
  num_hidden_layers: 24
  num_attention_heads: 14
  num_key_value_heads: 2
  head_dim: 64
  vocab_size: 151936
  tie_word_embeddings: true
  max_position_embeddings: 131072
gpus: 4
baseline:
  zero_stage: 3
  optimizer: adam_mini
# The card, the length and the batch are assumed. The failure depends on none of them.
gpu: A100-40GB
precision: bf16
seq_len: 2048
global_batch: 32
space: quick
