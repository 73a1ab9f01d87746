knobs:
  zero_stage:
  - 1
  - 3
  micro_batch:
  - 1
  - 4
  checkpointing:
  - false
  - true
