"""Text to token ids and back: GPT-2's byte-pair encoding through tiktoken, or one token for each character.

Both are stored as Hugging Face stores them, and tokenizer_config.json names the kind under "lazygrad_tokenizer".
"""

from __future__ import annotations

import codecs
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lazygrad.nn.models.hub import Source, read_json, write_json, write_text

if TYPE_CHECKING:
    import tiktoken

END_OF_TEXT = "<|endoftext|>"
VOCAB, MERGES, ADDED, COMBINED = "vocab.json", "merges.txt", "added_tokens.json", "tokenizer.json"
SETTINGS = "tokenizer_config.json"
FILES = (VOCAB, MERGES, ADDED, COMBINED, SETTINGS)

# Byte-pair encoding merges only within these pieces: contractions, words, numbers, other signs, and spaces.
_PIECES = r"'(?:s|t|re|ve|m|ll|d)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# The files spell a byte as its Latin-1 character where that is visible, and the others as 256, 257 and so on.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_UNSPELL = {256 + index: byte for index, byte in enumerate(_INVISIBLE)}


class Tokenizer:
    """Turns text into token ids and back. Get one from `from_pretrained` or `from_characters`; `len` counts its ids.

    `kind` is "bpe" or "char". `eos_token_id` is the id of `<|endoftext|>`, or None where there is no such token.
    """

    kind: str
    eos_token_id: int | None = None
    _bytes: dict[int, bytes]

    @staticmethod
    def from_pretrained(name: str | os.PathLike[str]) -> Tokenizer:
        """The tokenizer of a model in a folder or on the Hugging Face hub."""
        source = Source(name)
        try:
            return _load(source)
        except (KeyError, TypeError, AttributeError, UnicodeError) as error:
            raise ValueError(f"the tokenizer files of {source.name} are damaged: {error!r}") from None

    @staticmethod
    def from_characters(text: Iterable[str]) -> Tokenizer:
        """A token for each distinct character of `text`, which may come in pieces, numbered in sorted order."""
        alphabet: set[str] = set()
        for piece in [text] if isinstance(text, str) else text:
            alphabet.update(piece)
        if not alphabet:
            raise ValueError("cannot make a tokenizer from empty text")
        return _Characters({character: index for index, character in enumerate(sorted(alphabet))})

    def __len__(self) -> int:
        return max(self._bytes) + 1

    def encode(self, text: str) -> list[int]:
        """The ids of `text`. With byte-pair encoding, `<|endoftext|>` in it becomes the end-of-text token."""
        raise NotImplementedError

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Bytes that make no character come out as U+FFFD."""
        return "".join(self.decode_stream(ids))

    def decode_stream(self, ids: Iterable[int]) -> Iterator[str]:
        """The text of `ids`, piece by piece as they arrive. A character that spans tokens waits until it is whole."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for token in ids:
            if piece := decoder.decode(self.token_bytes(token)):
                yield piece
        if piece := decoder.decode(b"", final=True):
            yield piece

    def token_bytes(self, token: int) -> bytes:
        """The UTF-8 bytes of one token, which may be only part of a character."""
        if int(token) not in self._bytes:
            raise IndexError(f"token id {token} is not in the tokenizer's vocabulary of {len(self)}")
        return self._bytes[int(token)]

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write files that `from_pretrained` and transformers' `AutoTokenizer` both load."""
        path = Path(folder)
        path.mkdir(parents=True, exist_ok=True)
        written = [*self._write(path), SETTINGS]
        for stale in set(FILES) - set(written):
            (path / stale).unlink(missing_ok=True)
        loader = "GPT2Tokenizer" if self.kind == "bpe" else "PreTrainedTokenizerFast"
        write_json(path / SETTINGS, {"tokenizer_class": loader, "lazygrad_tokenizer": self.kind})

    def _write(self, folder: Path) -> list[str]:
        raise NotImplementedError

    def _describe(self) -> dict[str, Any]:
        """What the browser page needs to encode and decode. Bytes are spelled as Latin-1."""
        tokens = [self._bytes.get(token, b"").decode("latin-1") for token in range(len(self))]
        return {"kind": self.kind, "tokens": tokens, "endOfText": self.eos_token_id}


class _Characters(Tokenizer):
    kind = "char"

    def __init__(self, vocabulary: dict[str, int]) -> None:
        self._ids = vocabulary
        self._bytes = {token: character.encode() for character, token in vocabulary.items()}

    def encode(self, text: str) -> list[int]:
        try:
            return list(map(self._ids.__getitem__, text))
        except KeyError:
            unknown = ", ".join(map(repr, sorted(set(text) - set(self._ids))[:10]))
            raise ValueError(f"the model's alphabet of {len(self)} characters does not have {unknown}") from None

    def _write(self, folder: Path) -> list[str]:
        write_json(folder / VOCAB, self._ids, indent=None)
        model = {"type": "BPE", "vocab": self._ids, "merges": []}
        write_json(
            folder / COMBINED, {"version": "1.0", "added_tokens": [], "decoder": {"type": "Fuse"}, "model": model}
        )
        return [VOCAB, COMBINED]


class _BytePairs(Tokenizer):
    kind = "bpe"

    def __init__(self, vocabulary: dict[str, int], merges: Sequence[Sequence[str]], added: dict[str, int]) -> None:
        self._vocabulary, self._merges = vocabulary, merges
        self._added = {text: token for text, token in added.items() if vocabulary.get(text) != token}
        self._special = added | ({END_OF_TEXT: vocabulary[END_OF_TEXT]} if END_OF_TEXT in vocabulary else {})
        self.eos_token_id = self._special.get(END_OF_TEXT)
        self._bytes = {
            token: spelled.translate(_UNSPELL).encode("latin-1")
            for spelled, token in vocabulary.items()
            if spelled not in self._special
        } | {token: text.encode() for text, token in self._special.items()}
        # tiktoken numbers tokens by the order in which they merge, and a vocabulary may number them otherwise.
        single = [token for spelled, token in vocabulary.items() if len(spelled) == 1]
        if len({self._bytes[token] for token in single} & {bytes([byte]) for byte in range(256)}) < 256:
            raise ValueError("the tokenizer is not a byte-level one like GPT-2's: some bytes have no token")
        self._by_rank = list(dict.fromkeys([*single, *(vocabulary["".join(pair)] for pair in merges)]))
        self._ranks = {self._bytes[token]: rank for rank, token in enumerate(self._by_rank)}
        self._by_rank += self._special.values()

    @cached_property
    def _encoding(self) -> tiktoken.Encoding:
        import tiktoken

        special = {text: rank for rank, text in enumerate(self._special, len(self._by_rank) - len(self._special))}
        return tiktoken.Encoding("gpt2", pat_str=_PIECES, mergeable_ranks=self._ranks, special_tokens=special)

    def encode(self, text: str) -> list[int]:
        return list(map(self._by_rank.__getitem__, self._encoding.encode(text, allowed_special="all")))

    def _describe(self) -> dict[str, Any]:
        ranked = self._by_rank[: len(self._by_rank) - len(self._special)]
        return super()._describe() | {"ranked": ranked, "special": list(self._special.items())}

    def _write(self, folder: Path) -> list[str]:
        write_json(folder / VOCAB, self._vocabulary, indent=None)
        write_text(folder / MERGES, "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in self._merges))
        if not self._added:
            return [VOCAB, MERGES]
        write_json(folder / ADDED, self._added)
        return [VOCAB, MERGES, ADDED]


def _load(source: Source) -> Tokenizer:
    if not (source.at_hand(VOCAB) or source.at_hand(COMBINED)):
        # The vocabulary comes last, so once it is cached the others are too.
        _ = source.fetch(ADDED), source.fetch(MERGES), source.fetch(VOCAB) or source.fetch(COMBINED)
    vocab, merges, added, combined, settings = map(source.at_hand, FILES)
    kind = read_json(settings).get("lazygrad_tokenizer") if settings else None
    if kind not in (None, "char", "bpe"):
        raise ValueError(f"{source.name} has a tokenizer of kind {kind!r}, which needs a newer lazygrad")
    vocabulary = read_json(vocab) if vocab else {}
    if vocabulary and (kind == "char" or (merges is None and all(len(token) == 1 for token in vocabulary))):
        return _Characters(vocabulary)
    if combined:
        return _load_combined(combined)
    merges = merges or (source.fetch(MERGES) if vocab else None)
    if merges is None or vocab is None:
        raise FileNotFoundError(f"{source.name} has no tokenizer: that takes {VOCAB} and {MERGES}, or {COMBINED}")
    lines = merges.read_text(encoding="utf-8-sig").split("\n")
    pairs = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    return _BytePairs(vocabulary, pairs, read_json(added) if added else {})


def _load_combined(path: Path) -> Tokenizer:
    content = read_json(path)
    model, splitter = content["model"], content.get("pre_tokenizer") or {}
    plain = splitter.get("type") == "ByteLevel" and splitter.get("use_regex", True) and not content.get("normalizer")
    if not plain or splitter.get("add_prefix_space") or "merges" not in model:
        raise ValueError(f"{path} describes a tokenizer that splits text in another way than GPT-2's")
    pairs = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    return _BytePairs(model["vocab"], pairs, _added_tokens(content))


def _added_tokens(combined: dict[str, Any]) -> dict[str, int]:
    return {token["content"]: token["id"] for token in combined.get("added_tokens", ())}


def size_at_hand(source: Source) -> int | None:
    """How many ids a model's tokenizer has, if that can be told without the network."""
    vocab, added, combined = map(source.at_hand, (VOCAB, ADDED, COMBINED))
    try:
        if combined:
            content = read_json(combined)
            ids = [*content["model"]["vocab"].values(), *_added_tokens(content).values()]
        else:
            ids = [token for path in (vocab, added) if vocab and path for token in read_json(path).values()]
        return int(max(ids)) + 1
    except (KeyError, TypeError, AttributeError, ValueError):
        return None  # loading the tokenizer says what is wrong, and the weights are of use without it
