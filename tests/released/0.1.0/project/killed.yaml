model:
  model_type: llama
  hidden_size: 64
  intermediate_size: 128
  num_hidden_layers: 1
  num_attention_heads: 4
  vocab_size: 512
seq_len: 32
global_batch: 2
gpus: 2
precision: fp32
memory: 1GiB
host_memory: 16GiB
space:
  knobs:
    zero_stage:
    - 1
    - 3
trials: 2
out: runs/killed
