# The few knobs that usually decide the speed. The others keep the baseline's values.
knobs:
  zero_stage: [0, 1, 2, 3]
  micro_batch: auto
  checkpointing: auto
  reduce_bucket_size: [layer, 4 layers]
