"""A model costs the device no more through PyTorch than when it is written in lazygrad."""

import pytest
import torch
from support.dry_run import dry_device

import lazygrad as lg

BATCH, TOKENS, WIDTH, HEADS = 32, 128, 768, 12


def encoder_layer(library):
    """BERT's, in the words that transformers uses."""
    nn, F = library.nn, library.nn.functional

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
            self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
            self.first_norm, self.second_norm, self.dropout = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), nn.Dropout(0.1)

        def forward(self, x, mask):
            heads = [
                part(x).view(BATCH, TOKENS, HEADS, -1).transpose(1, 2) for part in (self.query, self.key, self.value)
            ]
            attended = F.scaled_dot_product_attention(*heads, mask, 0.1 * self.training)
            attended = attended.transpose(1, 2).contiguous().reshape(x.shape)
            x = self.first_norm(self.dropout(self.out(attended)) + x)
            return self.second_norm(self.dropout(self.down(F.gelu(self.up(x)))) + x)

    return Layer()


def costs(library, device, training):
    """The kernels of a replayed step, and the most memory that it holds."""
    layers = library.nn.ModuleList([encoder_layer(library) for _ in range(2)]).to(device).train(training)
    optimizer = library.optim.AdamW(layers.parameters())

    @lg.jit
    def step(x, mask):
        with library.set_grad_enabled(training):
            for layer in layers:
                x = layer(x, mask)
            loss = x.square().mean()
        if training:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    inputs = library.ones(BATCH, TOKENS, WIDTH, device=device), library.ones(BATCH, 1, 1, TOKENS, device=device) > 0
    launched = lg.get_default_device()._backend.launched
    for _ in range(4):
        launched.clear()
        lg.reset_peak_memory_stats()
        step(*inputs)
    return len(launched), lg.stats().bytes_peak


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_an_encoder(training, wgpu):
    lg.set_default_device(dry_device())
    kernels, memory = costs(torch, wgpu, training)
    lg.set_default_device(dry_device())
    our_kernels, our_memory = costs(lg, lg.get_default_device(), training)
    # PyTorch's optimizer counts its steps on the device, in one small vector.
    assert kernels <= our_kernels + training and memory <= our_memory + 1024 * training
