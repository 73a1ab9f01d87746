# trl sft --config trl_sft.yaml --nproc_per_node 2
model_name_or_path: model
dataset_name: answers
max_length: 256  # longer rows are cut
deepspeed: ds_z3.json

output_dir: out
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 1.0e-2
num_train_epochs: 1
eval_strategy: epoch
bf16: false
logging_steps: 1
report_to: none
