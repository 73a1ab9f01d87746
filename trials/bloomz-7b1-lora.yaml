# bloomz-7b1 with LoRA of rank 8, under the stock ZeRO-3 config with both offloads.
#   autotune estimate trials/bloomz-7b1-lora.yaml    counts 3,932,160 trainable parameters of 7,072,948,224
#   autotune plan trials/bloomz-7b1-lora.yaml        whether the offload is needed, and what it costs
model:
  model_type: bloom
  hidden_size: 4096
  n_layer: 30
  n_head: 32
  vocab_size: 250880
  tie_word_embeddings: true
lora_rank: 8
baseline:
  offload_optimizer: cpu
  offload_param: cpu
# The cards, the precision, the length and the batch are assumed. The counts depend on none of them.
gpu: A10
gpus: 4
precision: bf16
seq_len: 512
global_batch: 16
space:
  knobs:
    micro_batch: auto
    offload_optimizer: auto
    offload_param: auto
    checkpointing: [false, true]
trials: 4
