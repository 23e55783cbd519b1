"""Embed sentences with a transformers model on lazygrad's device for PyTorch, and rank them by likeness to a query.

It needs PyTorch and transformers: pip install torch transformers
"""

from __future__ import annotations

import argparse
import sys

import lazygrad as lg
from lazygrad.examples import console

QUERY = "How do I bake bread?"
SENTENCES = [
    "The train to Lyon leaves at nine.",
    "Knead the dough, let it rise, and put it in a hot oven.",
    "A GPU runs thousands of threads at once.",
    "Sourdough needs flour, water and salt.",
]


def rank(args: argparse.Namespace) -> None:
    import torch
    from transformers import AutoModel, AutoTokenizer

    device = lg.torch_device()  # nothing else here is lazygrad's
    model = AutoModel.from_pretrained(args.model).to(device)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer([args.query, *args.sentences], padding=True, truncation=True, return_tensors="pt").to(device)
    with torch.no_grad():
        tokens = model(**batch).last_hidden_state * batch["attention_mask"].unsqueeze(-1)
        embeddings = torch.nn.functional.normalize(tokens.sum(1))
        likeness = embeddings[1:] @ embeddings[0]

    console.say(f"on {console.device_name()}")
    print(args.query)
    for score, sentence in sorted(zip(likeness.tolist(), args.sentences, strict=True), reverse=True):
        print(f"{score:6.2f}  {sentence}")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="default: %(default)s")
    parser.set_defaults(run=rank)
    try:
        return console.run_command(parser.parse_args(argv))
    except ModuleNotFoundError as error:
        console.say(f"error: {error}: pip install torch transformers")
        return 1


if __name__ == "__main__":
    sys.exit(main())
