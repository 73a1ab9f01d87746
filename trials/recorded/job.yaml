# result.json beside this file is a run of this job on two CPU ranks. The notebooks and the tests open it.
model:
  model_type: llama
  hidden_size: 256
  intermediate_size: 688
  num_hidden_layers: 4
  num_attention_heads: 4
  vocab_size: 4096
seq_len: 128
global_batch: 16
gpus: 2
memory: 130MiB
set: {compile: false}
trials: 14
