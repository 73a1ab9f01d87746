"""A script's batch at another length, and its form without its text."""

import math
from types import SimpleNamespace

import torch

from autotune.training.stretching import Lengths, stretched, stretched_as_loaded
from autotune.training.surveyed_batch import batch_like, describe_batch

IMAGE = 9


class PreTrainedModel(torch.nn.Module):
    config = SimpleNamespace(image_token_id=IMAGE)
    config.get_text_config = SimpleNamespace


def batch_with_an_image():
    tokens = torch.tensor([[5, IMAGE, IMAGE, 6, 7], [5, 8, 4, 0, 0]])
    labels = torch.tensor([[-100, IMAGE, IMAGE, 6, 7], [-100, -100, 4, -100, -100]])
    grid = torch.tensor([[1, 2, 4]])
    return {"input_ids": tokens, "attention_mask": tokens.ne(0).long(), "labels": labels, "image_grid_thw": grid}


def test_only_text_that_is_trained_on_is_repeated():
    longer = stretched(batch_with_an_image(), 8, [IMAGE])
    assert longer["input_ids"].tolist() == [[5, IMAGE, IMAGE, 6, 7, 6, 7, 6], [5, 8, 4, 0, 0, 4, 4, 4]]
    assert longer["attention_mask"][1].tolist() == [1, 1, 1, 0, 0, 1, 1, 1]
    assert longer["image_grid_thw"].tolist() == [[1, 2, 4]]


def test_each_answer_of_a_pair_fills_what_its_prompt_leaves():
    lengths = {"prompt": 3, "chosen": 2, "rejected": 4}
    batch = {
        f"{part}_{name}": torch.ones(1, length, dtype=torch.long)
        for part, length in lengths.items()
        for name in ("input_ids", "attention_mask")
    }
    longer = stretched_as_loaded(batch, Lengths(10, math.inf), [])
    assert {name: tensor.shape[1] for name, tensor in longer.items()} == {
        name: 3 if name.startswith("prompt") else 7 for name in batch
    }


def test_a_row_is_cut_only_where_that_is_asked_for():
    row = torch.ones(1, 12, dtype=torch.long)
    batch = {"prompt_input_ids": row[:, :8], "chosen_input_ids": row, "chosen_labels": row}  # as ORPO has it
    bounds = (Lengths(10, math.inf), Lengths(16, math.inf), Lengths(0, 10))
    assert [stretched_as_loaded(batch, each, [])["chosen_labels"].shape[1] for each in bounds] == [12, 16, 10]


def test_a_tuple_and_a_flattened_row_are_stretched_too():
    tokens, rewards = torch.ones(2, 1, 3, dtype=torch.long), torch.ones(2)
    longer = stretched_as_loaded((tokens, tokens.float(), rewards), Lengths(8, math.inf), [])
    assert [tuple(tensor.shape) for tensor in longer] == [(2, 1, 8), (2, 1, 8), (2,)]
    flat = {"input_ids": torch.tensor([[5, 6, 7]]), "position_ids": torch.tensor([[0, 1, 0]])}
    assert stretched_as_loaded(flat, Lengths(6, math.inf, 2), [])["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2]]


def test_a_surveyed_batch_keeps_masks_and_grids_and_none_of_the_text():
    batch = batch_with_an_image()
    again = batch_like(describe_batch(batch, PreTrainedModel()))
    assert again["input_ids"].tolist() == [[3, IMAGE, IMAGE, 3, 3], [3] * 5]
    assert again["labels"].eq(-100).equal(batch["labels"].eq(-100))
    assert all(again[name].equal(batch[name]) for name in ("attention_mask", "image_grid_thw"))
