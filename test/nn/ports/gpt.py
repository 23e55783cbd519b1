"""A GPT and its training loop, as they are usually written for PyTorch."""

import math
from dataclasses import dataclass

import torch
import torch.nn as nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR


@dataclass
class Config:
    vocabulary: int = 23
    context: int = 8
    width: int = 16
    heads: int = 2
    layers: int = 2
    dropout: float = 0.0


class Attention(nn.Module):
    def __init__(self, config, fused):
        super().__init__()
        self.heads, self.fused, self.p = config.heads, fused, config.dropout
        self.qkv = nn.Linear(config.width, 3 * config.width, bias=False)
        self.proj = nn.Linear(config.width, config.width)
        size = config.context
        self.register_buffer("mask", torch.tril(torch.ones(size, size)).view(1, 1, size, size), persistent=False)

    def forward(self, x):
        B, T, C = x.size()
        q, k, v = (t.view(B, T, self.heads, -1).transpose(1, 2) for t in self.qkv(x).split(C, dim=2))
        if self.fused:
            y = F.scaled_dot_product_attention(q, k, v, dropout_p=self.p if self.training else 0, is_causal=True)
        else:
            scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
            y = F.softmax(scores.masked_fill(self.mask[:, :, :T, :T] == 0, float("-inf")), dim=-1) @ v
        return self.proj(y.transpose(1, 2).contiguous().view(B, T, C))


class Block(nn.Module):
    def __init__(self, config, fused):
        super().__init__()
        width = config.width
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(width), Attention(config, fused), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.dropout(self.mlp(self.norm2(x)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = config = Config()
        self.body = nn.ModuleDict(
            dict(
                tokens=nn.Embedding(config.vocabulary, config.width),
                positions=nn.Embedding(config.context, config.width),
                blocks=nn.ModuleList([Block(config, fused=n == 0) for n in range(config.layers)]),
                norm=nn.LayerNorm(config.width),
            )
        )
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)
        self.body.tokens.weight = self.head.weight
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, (nn.Linear, nn.Embedding)):
            torch.nn.init.normal_(module.weight, mean=0.0, std=0.1)
        if isinstance(module, nn.Linear) and module.bias is not None:
            module.bias.data.zero_()

    def forward(self, ids, targets=None):
        x = self.body.tokens(ids) + self.body.positions(torch.arange(ids.size(1), dtype=torch.long, device=ids.device))
        for block in self.body.blocks:
            x = block(x)
        x = self.body.norm(x)
        if targets is None:
            return self.head(x[:, [-1], :])
        logits = self.head(x)
        return F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)

    @torch.no_grad()
    def generate(self, ids, count):
        for _ in range(count):
            logits = self(ids[:, -self.config.context :])[:, -1, :]
            best, _ = torch.topk(logits, 1)
            logits[logits < best[:, [-1]]] = -float("inf")
            ids = torch.cat((ids, torch.multinomial(F.softmax(logits, dim=-1), num_samples=1)), dim=1)
        return ids


def train(model):
    """The losses, then the tokens of a sample."""
    text = torch.arange(200) ** 2 % model.config.vocabulary
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95))
    scheduler = LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / 3))
    losses = []
    for step in range(12):
        starts = torch.arange(4) * 31 + step
        x = torch.stack([text[i : i + 8] for i in starts])
        y = torch.stack([text[i + 1 : i + 9] for i in starts])
        loss = model(x, y)
        optimizer.zero_grad(set_to_none=True)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses, model.eval().generate(text[None, :8], 3)[0].tolist()
