"""GPT-2 in a Hugging Face folder: config.json, and safetensors in one file or in shards.

The files hold the blocks' matrices as (in, out). Ours are (out, in), as in `Linear`, so they are transposed on the
host on the way in and out.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (safetensors reads bfloat16 only once this is imported)
import numpy as np
import safetensors
from numpy.typing import NDArray

import lazygrad as lg
from lazygrad import Tensor
from lazygrad.nn.models.config import GPT2Config
from lazygrad.nn.models.hub import Source, read_json, write_json
from lazygrad.nn.models.tokenizer import size_at_hand

CONFIG, WEIGHTS, SHARD_INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "ckpt.pt")
_PREFIX, _HEAD, _TABLE = "transformer.", "lm_head.weight", "wte.weight"
_MASK = re.compile(r"h\.\d+\.attn\.(masked_)?bias")
# Settings that would make another model of it, with the only value that we implement.
_FIXED = {
    "model_type": "gpt2",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}


def _is_transposed(name: str) -> bool:
    return name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight"))


class SavedModel:
    """The config and the tensors of a folder or a hub repository, read one tensor at a time."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self._source = source = Source(name)
        config = source.fetch(CONFIG)
        if config is None:
            raise self._missing(CONFIG)
        settings = self._read_settings(config)
        self._places: dict[str, tuple[Path, str]] = {}  # our name: the file, and the name there
        for path in self._weight_files():
            with self._open(path) as file:
                keys = file.keys()
            self._places |= {key.removeprefix(_PREFIX): (path, key) for key in keys}
        self._unused = {name for name in self._places if not _MASK.fullmatch(name)}
        if _HEAD in self._places and settings.get("tie_word_embeddings", True):
            self._places.setdefault(_TABLE, self._places[_HEAD])
            settings["tie_word_embeddings"] = np.array_equal(self._array(_HEAD), self._array(_TABLE))
            self._unused.discard(_HEAD)
        try:
            self.config = GPT2Config(**settings)
        except ValueError as error:
            raise ValueError(f"{config}: {error}") from None

    def _missing(self, file: str) -> FileNotFoundError:
        pickle = next(filter(self._source.offers, _PICKLES), None)
        if pickle is None:
            return FileNotFoundError(f"{self._source.name} is not a model: it has no {file}")
        return FileNotFoundError(
            f"{self._source.name} has its weights only in a pickle, {pickle}, which lazygrad never opens. To convert "
            "it, load it where PyTorch is installed and save it as safetensors: "
            f"transformers.GPT2LMHeadModel.from_pretrained({self._source.name!r}).save_pretrained('converted')"
        )

    def _read_settings(self, path: Path) -> dict[str, Any]:
        saved = read_json(path)
        for name, value in _FIXED.items():
            if saved.get(name, value) != value:
                raise ValueError(f"{path}: {name} is {saved[name]!r}, and only GPT-2 with {value!r} is supported")
        settings = {field.name: saved[field.name] for field in fields(GPT2Config) if field.name in saved}
        if "n_ctx" in saved:
            settings.setdefault("n_positions", saved["n_ctx"])
        vocabulary = settings.get("vocab_size", GPT2Config.vocab_size)
        if isinstance(vocabulary, int):
            if settings.get("eos_token_id") not in range(vocabulary):
                settings["eos_token_id"] = None  # transformers writes 50256 however small the vocabulary is
            size = size_at_hand(self._source)
            if size is not None and size < vocabulary:
                settings["tokenizer_size"] = size
        return settings

    def _weight_files(self) -> list[Path]:
        found = self._source.fetch_any([WEIGHTS, SHARD_INDEX])
        if found is None:
            raise self._missing(WEIGHTS)
        if found.name == WEIGHTS:
            return [found]
        places = read_json(found).get("weight_map")
        if not isinstance(places, dict) or any(Path(str(shard)).name != shard for shard in places.values()):
            raise ValueError(f"{found} is damaged: its weight_map must name files in the same folder")
        shards = {shard: self._source.fetch(shard) for shard in sorted(set(places.values()))}
        for shard, path in shards.items():
            if path is None:
                raise FileNotFoundError(f"{self._source.name} lacks the shard {shard}, which {SHARD_INDEX} names")
        return [path for path in shards.values() if path is not None]

    def _open(self, path: Path) -> Any:
        try:
            return safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged or incomplete ({error}): delete it and fetch it again") from None

    def _array(self, name: str) -> NDArray[Any]:
        if name not in self._places:
            raise ValueError(f"the weights of {self._source.name} lack {name}, which its config calls for")
        path, key = self._places[name]
        with self._open(path) as file:
            dtype = file.get_slice(key).get_dtype()
            if dtype not in ("F64", "F32", "F16", "BF16"):
                raise ValueError(f"{path}: {key} is stored as {dtype}, and quantized weights are not supported")
            array: NDArray[Any] = file.get_tensor(key)
        return array

    def tensor(self, name: str, shape: tuple[int, ...], dtype: lg.dtype, device: str | lg.device | None) -> Tensor:
        array = self._array(name)
        wanted = shape[::-1] if _is_transposed(name) else shape
        if array.shape != wanted:
            raise ValueError(f"{self._source.name}: {name} has shape {array.shape}, but its config calls for {wanted}")
        self._unused.discard(name)
        return lg.tensor(_transpose(array) if _is_transposed(name) else array, dtype=dtype, device=device)

    def check_all_used(self) -> None:
        # Heads for other tasks are harmless, but a layer left over means that the config is wrong.
        left = sorted(name for name in self._unused if name.startswith(("h.", "lm_head.")))
        if left:
            raise ValueError(f"{self._source.name} holds weights that its config has no place for, such as {left[0]}")


def _transpose(matrix: NDArray[Any]) -> NDArray[Any]:
    """A transposed copy, made in bands that fit the processor's cache."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), 32):
        result[:, start : start + 32] = matrix[start : start + 32].T
    return result


def write_model(folder: str | os.PathLike[str], config: GPT2Config, weights: Mapping[str, Tensor]) -> None:
    tensors = {}
    for name, weight in weights.items():
        weight = weight.detach()
        if _is_transposed(name):
            weight = lg.tensor(_transpose(weight.numpy()), dtype=weight.dtype, device="numpy")
        tensors[name if name == _HEAD else _PREFIX + name] = weight
    Path(folder).mkdir(parents=True, exist_ok=True)
    lg.save(tensors, Path(folder, WEIGHTS))
    names = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "bos_token_id": config.eos_token_id}
    dtype = str(weights[_TABLE].dtype).rpartition(".")[2]
    write_json(Path(folder, CONFIG), names | asdict(config) | {"dtype": dtype})
