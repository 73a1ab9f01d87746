# For a model that needs stage 3: how much to gather ahead, and how long to keep it.
knobs:
  zero_stage: [3]
  micro_batch: auto
  prefetch_bucket_size: auto
  max_live_parameters: auto
  max_reuse_distance: auto
  param_persistence_threshold: auto
  reduce_bucket_size: auto
  sub_group_size: auto
  overlap_comm: [false, true]
  checkpointing: auto
