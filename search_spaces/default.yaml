# Every knob but those that the space wide adds. `auto` stands for the values that suit the model, the hardware
# and the global batch, together with the baseline's own. docs/knobs.md lists them.
knobs:
  zero_stage: [0, 1, 2, 3]
  micro_batch: auto
  prefetch_bucket_size: auto
  max_live_parameters: auto
  max_reuse_distance: auto
  param_persistence_threshold: auto
  reduce_bucket_size: auto
  sub_group_size: auto
  overlap_comm: [false, true]
  offload_optimizer: auto
  offload_param: auto
  checkpointing: auto
  offload_activations: auto
  compile: auto
  attention: auto
  optimizer: auto
  offload_ratio: auto
  hpz_partition_size: auto
