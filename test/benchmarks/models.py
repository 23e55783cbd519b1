"""Models in plain tensor code, and the greedy decoders that drive them.

A model is called as `model(ids)` for training. With a cache it is called as `model(ids, positions, cache)`, either
on a prompt from position 0 or on one more token, and gives the last position's logits.
"""

import numpy as np
import torch

import lazygrad as lg
from benchmarks.machine import CUDA, TORCH_DEVICE, sized
from benchmarks.workloads import CONTEXT, randomize

CAPACITY = 256
LLAMA = sized(
    {"vocabulary": 32000, "width": 768, "layers": 8, "heads": 12, "kv_heads": 4, "hidden": 2048},
    {"vocabulary": 1000, "width": 64, "layers": 2, "heads": 4, "kv_heads": 2, "hidden": 160},
)


def attend(q, k, v, **options):
    if isinstance(q, lg.Tensor):
        return lg.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
    if (group := q.shape[1] // k.shape[1]) > 1:  # PyTorch's fused float32 kernel does not take grouped heads
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)


def self_attention(q, k, v, positions, cache):
    """`cache` is None, or one layer's keys and values, each (1, heads, CAPACITY, head width)."""
    length = q.shape[2]
    if cache is not None:
        for stored, new in zip(cache, (k, v), strict=True):
            if isinstance(q, lg.Tensor):
                stored.narrow(2, positions[0], length).copy_(new)
            else:
                stored[:, :, positions] = new
    if length > 1:
        out = attend(q, k, v, is_causal=True)
    elif isinstance(q, lg.Tensor):
        out = attend(q, *cache, key_length=positions[0] + 1)
    else:
        out = attend(q, *cache, attn_mask=torch.arange(CAPACITY, device=q.device) <= positions[:, None])
    return out.transpose(1, 2).flatten(2)


def split_heads(x, heads):
    return x.reshape(*x.shape[:2], heads, -1).transpose(1, 2)


class PlainGPT2(torch.nn.Module):
    """GPT-2 in PyTorch, on the weights of a transformers model."""

    def __init__(self, source):
        super().__init__()
        self.body, self.heads = source.transformer, source.config.n_head
        self.cache_shape = source.config.n_layer, self.heads, source.config.n_embd // self.heads
        for block in self.body.h:
            for owner in (block.attn, block.mlp):
                for name, layer in list(owner.named_children()):
                    if name.startswith("c_"):  # transformers keeps these transposed, which decodes more slowly
                        linear = torch.nn.Linear(*layer.weight.shape, device="meta")
                        linear.weight = torch.nn.Parameter(layer.weight.detach().T.contiguous())
                        linear.bias = layer.bias
                        setattr(owner, name, linear)

    def forward(self, ids, positions=None, cache=None):
        functional, body = torch.nn.functional, self.body
        x = body.wte(ids) + (body.wpe.weight[: ids.shape[1]] if cache is None else body.wpe(positions))
        for index, block in enumerate(body.h):
            q, k, v = (split_heads(part, self.heads) for part in block.attn.c_attn(block.ln_1(x)).chunk(3, -1))
            x = x + block.attn.c_proj(self_attention(q, k, v, positions, None if cache is None else cache[index]))
            x = x + block.mlp.c_proj(functional.gelu(block.mlp.c_fc(block.ln_2(x)), approximate="tanh"))
        return functional.linear(body.ln_f(x if cache is None else x[:, -1:]), body.wte.weight)


def llama(library, vocabulary, width, layers, heads, kv_heads, hidden):
    """A model with RMSNorm, rotary positions, grouped-query attention and SwiGLU, in PyTorch or in lazygrad."""
    nn, head_width = library.nn, width // heads

    class RMSNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(library.ones(width))

        def forward(self, x):
            return x * library.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5) * self.weight

    def rotate(x, cos, sin):
        first, second = x.chunk(2, -1)
        return x * cos + library.cat((-second, first), -1) * sin

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention_norm, self.mlp_norm = RMSNorm(), RMSNorm()
            self.q, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
            self.k, self.v = (nn.Linear(width, kv_heads * head_width, bias=False) for _ in range(2))
            self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
            self.down = nn.Linear(hidden, width, bias=False)

        def forward(self, x, angles, positions, cache):
            h = self.attention_norm(x)
            q = rotate(split_heads(self.q(h), heads), *angles)
            k = rotate(split_heads(self.k(h), kv_heads), *angles)
            x = x + self.out(self_attention(q, k, split_heads(self.v(h), kv_heads), positions, cache))
            h = self.mlp_norm(x)
            return x + self.down(nn.functional.silu(self.gate(h)) * self.up(h))

    class Llama(nn.Module):
        def __init__(self):
            super().__init__()
            self.cache_shape = layers, kv_heads, head_width
            self.embedding = nn.Embedding(vocabulary, width)
            self.blocks = nn.ModuleList([Block() for _ in range(layers)])
            self.norm, self.head = RMSNorm(), nn.Linear(width, vocabulary, bias=False)
            frequencies = 10000.0 ** -np.linspace(0, 1, head_width // 2, endpoint=False)
            angles = np.outer(np.arange(max(CONTEXT, CAPACITY)), np.tile(frequencies, 2))
            self.register_buffer("cos", library.tensor(np.cos(angles).astype(np.float32)))
            self.register_buffer("sin", library.tensor(np.sin(angles).astype(np.float32)))

        def forward(self, ids, positions=None, cache=None):
            rows = slice(ids.shape[1]) if cache is None else positions
            x, angles = self.embedding(ids), (self.cos[rows], self.sin[rows])
            for index, block in enumerate(self.blocks):
                x = block(x, angles, positions, None if cache is None else cache[index])
            return self.head(self.norm(x if cache is None else x[:, -1:]))

    return Llama()


class Decoder:
    """Greedy decoding from a fixed prompt, with a preallocated cache, and the token and position on the device."""

    def __init__(self, library, model, prompt):
        on = {"device": TORCH_DEVICE} if library is torch else {}
        layers, heads, width = model.cache_shape
        self.model = model.eval()
        self.cache = [[library.zeros(1, heads, CAPACITY, width, **on) for _ in "kv"] for _ in range(layers)]
        self.prompt = library.tensor(prompt, **on)
        self.prompt_positions = library.arange(prompt.shape[1], **on)
        self.token = library.zeros(1, 1, dtype=library.int64, **on)
        self.position = library.zeros(1, dtype=library.int64, **on)

    def advance(self, ids, positions):
        token = self.model(ids, positions, self.cache).argmax(-1)
        self.token.copy_(token)
        self.position.copy_(positions[-1:] + 1)
        return token

    def read_prompt(self):
        return self.advance(self.prompt, self.prompt_positions)

    def step(self):
        return self.advance(self.token, self.position)


def _captured(function):
    """`function` as a CUDA graph."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def torch_decoder(model, prompt):
    """A function from a count to that many new tokens. On CUDA the step is compiled, and replayed as a graph."""
    decoder, calls = Decoder(torch, model, prompt), []

    @torch.no_grad()
    def generate(count):
        if not calls and CUDA:
            calls.extend([_captured(decoder.read_prompt), _captured(torch.compile(decoder.step, dynamic=False))])
        read_prompt, step = calls or (decoder.read_prompt, decoder.step)
        read_prompt()
        tokens = [decoder.token.item()]
        for _ in range(count - 1):
            step()
            tokens.append(decoder.token.item())
        return tokens

    return generate


def lazygrad_decoder(model, prompt):
    """As `torch_decoder`, under `jit`. Each step is queued before the token of the one before is read."""
    decoder = Decoder(lg, model, prompt)
    read_prompt, step = lg.jit(decoder.read_prompt), lg.jit(decoder.step)

    def generate(count):
        with lg.no_grad():
            tokens, token = [], read_prompt()
            for _ in range(count - 1):
                following = step()
                tokens.append(token.item())
                token = following
            return [*tokens, token.item()]

    return generate


def torch_llama():
    with TORCH_DEVICE:
        return randomize(llama(torch, **LLAMA).to(TORCH_DEVICE))


def lazygrad_llama():
    """With the same weights as `torch_llama`."""
    model = llama(lg, **LLAMA)
    model.load_state_dict({name: lg.tensor(value.cpu().numpy()) for name, value in torch_llama().state_dict().items()})
    lg.realize(*model.state_dict().values())
    return model
