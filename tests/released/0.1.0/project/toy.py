"""A small model and made-up text, so that the examples need no download."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 512


def make_model():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=VOCABULARY, **sizes))


def make_texts(count, shortest, longest):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(shortest, longest + 1, (count,), generator=generator).tolist()
    return [torch.randint(1, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def collate(texts):
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(text) for text in texts], batch_first=True)
    return {"input_ids": tokens, "attention_mask": tokens.ne(0).long(), "labels": tokens.masked_fill(tokens == 0, -100)}
