# FORCE_TORCHRUN=1 NPROC_PER_NODE=2 llamafactory-cli train llama_factory.yaml

### model
model_name_or_path: model

### method
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 4
lora_alpha: 32
lora_dropout: 0.05
lora_target: all
deepspeed: ds_z3.json  # the usual one

### dataset
dataset: alpaca
template: default
cutoff_len: 256

### train
output_dir: out
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
learning_rate: 1.0e-2
num_train_epochs: 1.0
logging_steps: 1
report_to: none
