"""PyTorch scripts that run as they are on CUDA and on `torch_device()`, each side in a process of its own.

Once that device is registered, a process can no longer train on CUDA. So the benchmarks' own never registers it.
"""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch

import lazygrad as lg

SMOLLM2 = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
SMALL = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def bert(model_name, device, full, **settings):
    import transformers

    config = transformers.BertConfig(**({} if full else SMALL), **settings)
    tokens = torch.randint(config.vocab_size, (32, 128) if full else (4, 32))
    mask = torch.ones_like(tokens)
    mask[::2, -5:] = 0
    return getattr(transformers, model_name)(config).to(device), tokens.to(device), mask.to(device)


def inference(device, full, jit):
    """It reads each result, so the host cannot run ahead of the device."""
    model, tokens, mask = bert("BertModel", device, full)
    run = lg.jit(model.eval()) if jit else model.eval()
    return torch.no_grad()(lambda: run(tokens, mask).last_hidden_state.mean((0, 1)).cpu())


def fine_tuning(device, full, jit, dropout=0.1):
    settings = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    model, tokens, mask = bert("BertForSequenceClassification", device, full, **settings)
    labels = torch.zeros(len(tokens), dtype=torch.long, device=device)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-6 if full else 1e-3)

    def step(tokens, mask, labels):
        optimizer.zero_grad()
        loss = model(tokens, mask, labels=labels).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    run = lg.jit(step) if jit else step
    return lambda: run(tokens, mask, labels)


def generation(device, full, jit, tokens):
    import transformers

    config = transformers.LlamaConfig(**(SMOLLM2 if full else SMALL), eos_token_id=None, pad_token_id=0)
    model = transformers.LlamaForCausalLM(config).eval().to(device)
    prompt = torch.randint(1, config.vocab_size, (1, 16)).to(device)
    if jit:
        model.generation_config.cache_implementation = "static"
        model.forward = lg.jit(model.forward)
    return lambda: model.generate(prompt, max_new_tokens=tokens, do_sample=False)[0, 16:].cpu()


_here = {}  # in a side's process: its device, and the script that it has set up


def _set_up(device, script, options):
    torch.set_float32_matmul_precision("highest")
    _here["device"] = lg.torch_device() if device == "wgpu" else torch.device(device)
    warnings.filterwarnings("error", "jit has|.*runs on the CPU")  # or a row would time something else
    torch.manual_seed(0)
    _here["run"] = script(_here["device"], **options)


def _run():
    _here["run"]()


def _result():
    return _here["run"]().tolist()


def _wait():
    torch.get_device_module(_here["device"]).synchronize()


class Side:
    """A process that runs scripts on one device."""

    def __init__(self, device):
        self._device, self._queued = device, []
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def set_up(self, script, **options):
        self._process.submit(_set_up, self._device, script, options).result()

    def result(self):
        return self._process.submit(_result).result()

    def run(self):
        self._queued.append(self._process.submit(_run))

    def wait(self):
        queued, self._queued = [*self._queued, self._process.submit(_wait)], []
        for call in queued:
            call.result()

    def close(self):
        self._process.shutdown(cancel_futures=True)
