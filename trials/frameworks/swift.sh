#!/usr/bin/env bash
# bash swift.sh
NPROC_PER_NODE=2 \
swift sft \
    --model model --model_type qwen2 --template qwen \
    --dataset data/alpaca.jsonl \
    --max_length 384 \
    --tuner_type lora --lora_rank 4 \
    --torch_dtype float32 --fp16 false --bf16 false --check_model false \
    --deepspeed zero3 \
    --per_device_train_batch_size 1 \
    --gradient_accumulation_steps 4 \
    --dataloader_num_workers 0 \
    --learning_rate 1e-2 --num_train_epochs 1 \
    --output_dir out --logging_steps 1 --report_to none
