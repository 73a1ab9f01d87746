# A real Hub model that is small enough for CPU ranks:  autotune run trials/distilgpt2.yaml
model: distilbert/distilgpt2
seq_len: 128
global_batch: 8
gpus: 2
space: quick
trials: 8
