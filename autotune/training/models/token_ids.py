"""The special tokens of a config, which synthetic text must have in the right places and nowhere else."""

from typing import Any

_ENDINGS = ("_token_id", "_token_index")
_OF_TEXT = ("pad_", "bos_", "eos_", "sep_", "unk_", "decoder_start_")


def vocabulary_of(config: Any) -> int | None:
    """Gives the number of tokens that a model knows."""
    return getattr(config.get_text_config(), "vocab_size", None)


def image_token_of(config: Any) -> int:
    """Gives the token that holds the place of an image's features."""
    for ending in _ENDINGS:
        token = getattr(config, f"image{ending}", None)
        if token is not None:
            return int(token)
    raise ValueError("its config has no image_token_id")


def special_tokens(config: Any) -> set[int]:
    """Gives all the tokens that the config names."""
    return {token for _, _, token in _named_tokens(config)}


def media_tokens(config: Any) -> set[int]:
    """Gives the tokens that stand for images, video and audio, or that mark their ends."""
    return {token for _, key, token in _named_tokens(config) if not key.startswith(_OF_TEXT)}


def move_into_vocabulary(config: Any) -> None:
    """Gives a free id to each special token that lies past the vocabulary, as in a config that was made small."""
    vocabulary = vocabulary_of(config)
    if not vocabulary:
        return
    taken = special_tokens(config)
    free = (token for token in reversed(range(vocabulary)) if token not in taken)
    moved = {token: next(free, 0) for token in sorted(taken) if token >= vocabulary}
    for part, key, token in _named_tokens(config):
        if token in moved:
            setattr(part, key, moved[token])


def give_a_padding_token(config: Any) -> None:
    """A decoder that classifies finds each row's end by it. Training scripts take it from the tokenizer."""
    for part in (config, config.get_text_config()):
        if vocabulary_of(config) and getattr(part, "pad_token_id", None) is None:
            part.pad_token_id = 0


def _named_tokens(config: Any) -> list[tuple[Any, str, int]]:
    return [
        (part, key, value)
        for part in (config, config.get_text_config())
        for key, value in vars(part).items()
        if key.endswith(_ENDINGS) and isinstance(value, int)
    ]
