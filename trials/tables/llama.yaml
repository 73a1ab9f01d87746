# llama.json holds every candidate of this job, run for real by benchmarks/record_table.py.
model: {model_type: llama, hidden_size: 192, intermediate_size: 512, num_hidden_layers: 4, num_attention_heads: 4, vocab_size: 2048}
seq_len: 96
global_batch: 16
gpus: 2
precision: bf16
memory: 41MB
space:
  knobs:
    zero_stage: [1, 2, 3]
    micro_batch: [1, 2, 4, 8]
    reduce_bucket_size: [36864, 4 layers]
    checkpointing: [false, 2, true]
    attention: [eager, sdpa]
