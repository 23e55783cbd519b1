"""What the commands of gpt2.py share."""

from __future__ import annotations

import sys

from tqdm import tqdm

import lazygrad as lg
from lazygrad.nn.models import GPT2, Tokenizer

DEFAULT_MODEL = "openai-community/gpt2"


def say(message: object) -> None:
    tqdm.write(str(message), file=sys.stderr)


def device_name() -> str:
    device = lg.get_default_device()
    adapters = [] if device.type == "numpy" else [info for info in lg.devices() if device == info.device]
    return f"{device} ({adapters[0].name})" if adapters else str(device)


def size_of(model: GPT2) -> str:
    return f"{sum(parameter.numel() for parameter in model.parameters()) / 1e6:.2f}M parameters"


def encode_prompt(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """An empty prompt starts from end-of-text. A character model has none, and starts from its first character."""
    return tokenizer.encode(prompt) or [tokenizer.eos_token_id or 0]
