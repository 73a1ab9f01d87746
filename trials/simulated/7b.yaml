# Llama-2 7B on 8 A100, from the stock ZeRO-3 config. A micro step is predicted at about 1.1 s.
model: {model_type: llama, max_position_embeddings: 4096}
gpu: A100-80GB
gpus: 8
seq_len: 4096
global_batch: 64
space:
  knobs:
    zero_stage: [0, 1, 2, 3]
    micro_batch: [1, 2, 4]
    prefetch_bucket_size: [15099494, 202383360]
    max_live_parameters: [1000000000, 6738415616]
    max_reuse_distance: [1000000000, 26953662464]
    reduce_bucket_size: [16777216, 202383360]
    overlap_comm: [false, true]
    checkpointing: [false, 2, true]
    compile: auto
