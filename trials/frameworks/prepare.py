"""Writes the tiny model and the made-up texts that these examples train on, so that they need no download.

Run it in this folder, with the Python that you train with.
"""

import json
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

WORDS = ["a", "red", "fox", "runs", "over", "the", "old", "hill", "and", "sleeps"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_model():
    """Its tokens are bytes."""
    vocabulary = {character: number for number, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained("model")

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 320}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen2", **sizes, **heads, eos_token_id=tokenizer.eos_token_id)
    AutoModelForCausalLM.from_config(config).save_pretrained("model")


def save_rows(path, rows):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def save_data():
    generator = random.Random(0)

    def text():
        return " ".join(generator.choices(WORDS, k=generator.randint(2, 8)))

    for split, count in (("train", 128), ("test", 8)):
        save_rows(f"answers/{split}.jsonl", [{"prompt": text(), "completion": f" {text()}"} for _ in range(count)])
        pairs = [{"prompt": text(), "chosen": f" {text()}", "rejected": f" {text()}"} for _ in range(count)]
        save_rows(f"pairs/{split}.jsonl", pairs)
    save_rows("data/alpaca.jsonl", [{"instruction": text(), "input": "", "output": text()} for _ in range(128)])
    Path("data/dataset_info.json").write_text(json.dumps({"alpaca": {"file_name": "alpaca.jsonl"}}))


if __name__ == "__main__":
    save_model()
    save_data()
