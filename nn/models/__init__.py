"""GPT-2, and what a program needs around a language model. All of it is written on lazygrad's public API."""

from lazygrad.nn.models.checkpoints import RunFolder
from lazygrad.nn.models.config import GPT2Config
from lazygrad.nn.models.evaluation import evaluate
from lazygrad.nn.models.gpt2 import GPT2, Inspection
from lazygrad.nn.models.gpt2_page import export_text_page
from lazygrad.nn.models.inspection import inspection_page
from lazygrad.nn.models.mlp import MLP
from lazygrad.nn.models.text import read_text
from lazygrad.nn.models.token_data import TokenData
from lazygrad.nn.models.tokenizer import Tokenizer

__all__ = [
    "GPT2",
    "MLP",
    "GPT2Config",
    "Inspection",
    "RunFolder",
    "TokenData",
    "Tokenizer",
    "evaluate",
    "export_text_page",
    "inspection_page",
    "read_text",
]


def __dir__() -> list[str]:
    return __all__
