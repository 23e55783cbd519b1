"""Pretrains a small GPT on a file of tokens, alone or on several ranks, resumes from its checkpoint and samples."""

import argparse
import inspect
import math
import os
from contextlib import nullcontext

import numpy as np
import torch
import torch.nn as nn
from torch.distributed import ReduceOp, all_reduce, barrier, destroy_process_group, init_process_group
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

parser = argparse.ArgumentParser()
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--compile", action="store_true")
args = parser.parse_args()

shape = dict(vocabulary=32, context=8, width=16, heads=2, layers=1, dropout=0.1)
batch_size, micro_batches, peak_rate = 4, 2, 2e-2


@torch.jit.script
def squared_relu(x):
    return F.relu(x) ** 2


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.qkv, self.attention_out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.up, self.mlp_out = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        B, T, C = x.size()
        q, k, v = (part.view(B, T, self.heads, -1).transpose(1, 2) for part in self.qkv(self.norm1(x)).split(C, dim=2))
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=None, is_causal=True)
        x = x + self.attention_out(y.transpose(1, 2).contiguous().view(B, T, C))
        return x + self.dropout(self.mlp_out(squared_relu(self.up(self.norm2(x)))))


class GPT(nn.Module):
    def __init__(self, vocabulary, context, width, heads, layers, dropout):
        super().__init__()
        self.context = context
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*[Block(width, heads, dropout) for _ in range(layers)])
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.tokens.weight = self.head.weight
        self.places = nn.Buffer(torch.arange(context), persistent=False)
        for name, parameter in self.named_parameters():
            if parameter.dim() >= 2:
                torch.nn.init.normal_(parameter, mean=0.0, std=0.1 / math.sqrt(2 * layers if "_out" in name else 1))

    def forward(self, ids, targets=None):
        x = self.norm(self.blocks(self.tokens(ids) + self.positions(self.places[: ids.size(1)])))
        if targets is None:
            return self.head(x[:, [-1], :]), None
        logits = self.head(x)
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)

    @torch.no_grad()
    def generate(self, ids, count, temperature, top_k):
        for _ in range(count):
            logits = self(ids[:, -self.context :])[0][:, -1, :] / temperature
            best, _ = torch.topk(logits, min(top_k, logits.size(-1)))
            logits[logits < best[:, [-1]]] = -float("Inf")
            ids = torch.cat((ids, torch.multinomial(F.softmax(logits, dim=-1), num_samples=1)), dim=1)
        return ids


device, on_cuda = args.device, "cuda" in args.device
is_parallel = int(os.environ.get("RANK", -1)) != -1
rank, local_rank = int(os.environ.get("RANK", 0)), int(os.environ.get("LOCAL_RANK", 0))
if is_parallel:
    init_process_group(backend="nccl" if on_cuda else "gloo")
    if on_cuda:
        device = f"cuda:{local_rank}"
        torch.cuda.set_device(device)
torch.manual_seed(1337 + rank)
torch.backends.cuda.matmul.allow_tf32 = True
torch.backends.cudnn.allow_tf32 = True
precision = torch.bfloat16 if torch.cuda.is_available() and torch.cuda.is_bf16_supported() else torch.float16
mixed = torch.amp.autocast(device_type="cuda", dtype=precision) if on_cuda else nullcontext()
scaler = torch.cuda.amp.GradScaler(enabled=precision == torch.float16)

if rank == 0:
    (np.arange(500) * 7 % 23).astype(np.uint16).tofile("tokens.bin")
if is_parallel:
    barrier()


def get_batch():
    data, length = np.memmap("tokens.bin", dtype=np.uint16, mode="r"), shape["context"]
    starts = torch.randint(len(data) - length, (batch_size,))
    x = torch.stack([torch.from_numpy(data[i : i + length].astype(np.int64)) for i in starts])
    y = torch.stack([torch.from_numpy(data[i + 1 : i + 1 + length].astype(np.int64)) for i in starts])
    if on_cuda:
        return x.pin_memory().to(device, non_blocking=True), y.pin_memory().to(device, non_blocking=True)
    return x.to(device), y.to(device)


def make_optimizer(model):
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    can_fuse = on_cuda and "fused" in inspect.signature(torch.optim.AdamW).parameters
    return torch.optim.AdamW(groups, lr=peak_rate, betas=(0.9, 0.95), **(dict(fused=True) if can_fuse else {}))


@torch.no_grad()
def estimate_loss(model):
    model.eval()
    losses = torch.zeros(2)
    for number in range(len(losses)):
        with mixed:
            losses[number] = model(*get_batch())[1].item()
    model.train()
    return losses.mean()


raw_model = GPT(**shape).to(device)
optimizer = make_optimizer(raw_model)
model = torch.compile(raw_model) if args.compile else raw_model
if is_parallel:
    model = DDP(model, device_ids=[local_rank] if on_cuda else None, broadcast_buffers=False)

for step in range(args.steps):
    for group in optimizer.param_groups:
        group["lr"] = peak_rate * min((step + 1) / 2, 0.55 + 0.45 * math.cos(math.pi * step / args.steps))
    total = 0.0
    for micro_step in range(micro_batches):
        if is_parallel:
            model.require_backward_grad_sync = micro_step == micro_batches - 1
        with mixed:
            logits, loss = model(*get_batch())
            loss = loss / micro_batches
        total += loss.detach()
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    if is_parallel:
        all_reduce(total, op=ReduceOp.SUM)
    if rank == 0:
        print(f"step {step}: loss {total.item():.5f}, norm {norm:.5f}")

if rank == 0:
    checkpoint = {"model": raw_model.state_dict(), "optimizer": optimizer.state_dict(), "shape": shape}
    torch.save(checkpoint | {"validation": estimate_loss(model)}, "checkpoint.pt")
    checkpoint = torch.load("checkpoint.pt", map_location=device)
    resumed = GPT(**checkpoint["shape"])
    resumed.load_state_dict(checkpoint["model"])
    make_optimizer(resumed.to(device)).load_state_dict(checkpoint["optimizer"])
    prompt = torch.tensor([0, 7], dtype=torch.long, device=device)[None, ...]
    print(f"validation {checkpoint['validation']:.5f}:", resumed.eval().generate(prompt, 3, 0.8, 5)[0].tolist())
if is_parallel:
    destroy_process_group()
