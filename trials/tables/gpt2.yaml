# gpt2.json holds every candidate of this job, run for real by benchmarks/record_table.py.
model: {model_type: gpt2, n_embd: 128, n_layer: 4, n_head: 4, vocab_size: 2048, n_positions: 64}
seq_len: 48
global_batch: 16
gpus: 1
precision: fp32
memory: 31MB
space:
  knobs:
    zero_stage: [0, 1, 2, 3]
    micro_batch: [1, 2, 4, 8, 16]
    checkpointing: [false, 2, true]
    optimizer: [adamw_torch, adamw_torch_fused]
