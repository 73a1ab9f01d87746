# stage3.json holds every candidate of this job, run for real by benchmarks/record_table.py.
# It was recorded after the search's design was fixed. The limit was chosen from dry runs' peaks alone.
model: {model_type: llama, hidden_size: 192, intermediate_size: 512, num_hidden_layers: 3, num_attention_heads: 4, vocab_size: 2048}
seq_len: 128
global_batch: 4
gpus: 2
precision: fp32
memory: 45.5MB
space:
  knobs:
    zero_stage: [3]
    prefetch_bucket_size: [0, 33177, 2 layers]
    max_live_parameters: [layer, 1000000000]
    max_reuse_distance: [0, 1000000000]
    param_persistence_threshold: [1920, 36864, 98304]
    reduce_bucket_size: [36864, layer, model]
