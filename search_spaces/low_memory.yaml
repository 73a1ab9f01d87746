# For a job that barely fits: small batches and buffers, checkpointing, and every kind of offload.
knobs:
  zero_stage: [2, 3]
  micro_batch: [1, 2]
  prefetch_bucket_size: [0, 0.5 layers]
  max_live_parameters: [0, 2 layers]
  max_reuse_distance: [0]
  param_persistence_threshold: [0]
  reduce_bucket_size: [0.25 layers, layer]
  sub_group_size: auto
  overlap_comm: [false]
  offload_optimizer: auto
  offload_param: auto
  checkpointing: [true]
  offload_activations: auto
  optimizer: auto  # the unfused ones need a temporary as large as the state that they update
