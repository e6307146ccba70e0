"""Generated models that have a tokenizer, and text for them."""

from pathlib import Path
from typing import Any

import numpy as np
from generated_models import generate_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from vocabularies import write_folder

ROWS = 272  # more than the tokenizer has tokens
TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|assistant|>"


def byte_tokenizer() -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate([*alphabet, "th"])}, [("t", "h")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|user|>", "<|assistant|>"])
    return tokenizer


def language_model(folder: Path, family: str = "llama", tokenizer: Tokenizer | None = None, **settings: Any) -> Path:
    usual: dict[str, Any] = {"vocab_size": ROWS, "bos_token_id": None, "eos_token_id": 257}
    generate_model(folder, family, **(usual | settings))
    if tokenizer:
        return write_folder(folder, tokenizer)
    return write_folder(folder, byte_tokenizer(), eos_token="<|end|>", chat_template=TEMPLATE)


def random_text(letters: int, seed: int = 0) -> str:
    return "".join(
        np.random.default_rng(seed).choice(list("abcdefghijklmnopqrstuvwxyz ABCDEFGH0123456789.,\n"), letters)
    )
