# t5.json holds every candidate of this job, run for real by benchmarks/record_table.py.
# It was recorded after the search had been designed on the other two.
model: {model_type: t5, d_model: 128, d_ff: 384, d_kv: 32, num_layers: 2, num_heads: 4, vocab_size: 4096, decoder_start_token_id: 0}
seq_len: 64
global_batch: 24
gpus: 2
precision: bf16
memory: 27MB
space:
  knobs:
    zero_stage: [0, 2, 3]
    micro_batch: [1, 2, 3, 6, 12]
    reduce_bucket_size: [16384, model]
    checkpointing: [false, 2, true]
    attention: [eager, sdpa]
