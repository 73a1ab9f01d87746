memory: 1GiB
host_memory: 16GiB
command: python with_trainer.py --deepspeed ds_config.json --output_dir model --per_device_train_batch_size
  1 --gradient_accumulation_steps 2
gpus: 2
space:
  knobs:
    zero_stage:
    - 1
trials: 2
out: runs/script
