"""Seeded damage to files, for the tests of their readers. `pytest --seeds START:STOP` runs more of it."""

import json
import random
from pathlib import Path

FROZEN = Path(__file__).parents[1] / "nn/frozen"
ODD = [None, True, False, 0, -1, 1, 2, 0.5, 10**9, 10**30, 1e300, "", "x", "..", "\ud800", [], [[]], [1], {}, {"x": 1}]
# What json.dumps cannot write goes in as text.
RAW = ["[" * 50_000 + "]" * 50_000, '{"a":' * 50_000, "9" * 5000, "NaN", "1e999", "/* " * 50_000, '"' + '\\"' * 50_000]


def draws(request, count):
    """A random generator for each seed. A failure shows the last seed among what was printed."""
    start, stop = map(int, (request.config.getoption("--seeds") or f"0:{count}").split(":"))
    for seed in range(start, stop):
        print("seed", seed)
        yield random.Random(seed)


def damaged_bytes(data, draw):
    at, end = draw.randrange(len(data)), draw.randrange(len(data))
    flipped = data[:at] + bytes([data[at] ^ 1 << draw.randrange(8)]) + data[at + 1 :]
    return draw.choice([data[:at], flipped, data[:at] + data[end:], data[:at] + bytes(8) + data[at + 8 :]])


def damaged_json(text, draw):
    """With one value replaced, removed, repeated or renamed, or cut short."""
    root = holder = [json.loads(text)]
    key = 0
    while isinstance(holder[key], dict | list) and holder[key] and draw.random() < (0.97 if holder is root else 0.85):
        holder = holder[key]
        key = draw.choice(list(holder)) if isinstance(holder, dict) else draw.randrange(len(holder))
    kind = draw.random()
    if kind < 0.05:
        return text[: draw.randrange(len(text))]
    if kind < 0.15:
        holder[key] = "@raw@"
    elif kind < 0.3 and holder is not root:
        del holder[key]
    elif kind < 0.4 and isinstance(holder, dict):
        holder[key + "x"] = holder.pop(key)
    elif kind < 0.4:
        holder.insert(key, holder[key])
    else:
        holder[key] = draw.choice(ODD)
    return json.dumps(root[0]).replace('"@raw@"', draw.choice(RAW))


def parts(data):
    """The header of a safetensors file, and the rest."""
    end = 8 + int.from_bytes(data[:8], "little")
    return data[8:end].decode(), data[end:]


def joined(header, rest):
    return len(header.encode()).to_bytes(8, "little") + header.encode() + rest


def damaged_safetensors(data, draw):
    """With a damaged header or a wrong length. Nothing can tell a changed number from a right one."""
    header, rest = parts(data)
    return draw.choice([joined(damaged_json(header, draw), rest)] * 3 + [data[: draw.randrange(len(data))]])


def damaged_structure(data, draw):
    """A file from `lazygrad.save` that is still a sound safetensors file."""
    text, rest = parts(data)
    header = json.loads(text)
    header["__metadata__"]["lazygrad"] = damaged_json(header["__metadata__"]["lazygrad"], draw)
    return joined(json.dumps(header), rest)
