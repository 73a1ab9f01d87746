#!/usr/bin/env bash
# bash trl_dpo.sh
cd "$(dirname "$0")"
BATCH=1
export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True

trl dpo \
  --nproc_per_node 2 \
  --model_name_or_path model \
  --dataset_name pairs \
  --max_length 128 \
  --deepspeed ds_z3.json \
  --per_device_train_batch_size $BATCH \
  --gradient_accumulation_steps 4 \
  --learning_rate 1e-2 --num_train_epochs 1 --bf16 false \
  --output_dir out --logging_steps 1 --report_to none

echo "This stands for an upload." > uploaded
