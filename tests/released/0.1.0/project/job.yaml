model:
  model_type: llama
  hidden_size: 64
  intermediate_size: 128
  num_hidden_layers: 1
  num_attention_heads: 4
  vocab_size: 512
seq_len: 32
global_batch: 8
gpus: 2
precision: fp32
