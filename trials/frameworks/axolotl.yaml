# axolotl train axolotl.yaml --launcher torchrun -- --nproc_per_node 1
base_model: model
datasets:
  - path: data/alpaca.jsonl
    type: alpaca
dataset_num_proc: 1
sequence_len: 384

deepspeed: ds_z3.json
output_dir: out
micro_batch_size: 1
gradient_accumulation_steps: 4
gradient_checkpointing: true
learning_rate: 1.0e-2
num_epochs: 1
bf16: false
logging_steps: 1
