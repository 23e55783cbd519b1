"""Generate text with GPT-2, train or fine-tune one, evaluate it, look inside it, or export it to a web page.

    python examples/gpt2.py generate --prompt "The capital of France is"
    python examples/gpt2.py train --preset char --data input.txt --out out/char
    python examples/gpt2.py eval --model out/char/best --data held-out.txt
    python examples/gpt2.py inspect --prompt "The capital of France is"
    python examples/gpt2.py export --model distilbert/distilgpt2 --out out/page

Text goes to stdout, and everything else to stderr. Exit status 3 means that the model hub could not be reached.
"""

from __future__ import annotations

import argparse
import io
import itertools
import math
import os
import shlex
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

import lazygrad as lg
from lazygrad import Tensor, nn
from lazygrad.nn import functional as F
from lazygrad.nn.distributed import World
from lazygrad.nn.models import GPT2, GPT2Config, RunFolder, TokenData, Tokenizer, evaluate, inspection_page, read_text
from lazygrad.optim import AdamW

DEFAULT_MODEL = "openai-community/gpt2"


def say(message: object) -> None:
    tqdm.write(str(message), file=sys.stderr)


def device_name() -> str:
    device = lg.get_default_device()
    adapters = [] if device.type == "numpy" else [info for info in lg.devices() if device == info.device]
    return f"{device} ({adapters[0].name})" if adapters else str(device)


# Using a model


def load(args: argparse.Namespace) -> tuple[GPT2, Tokenizer]:
    device = device_name()
    model = GPT2.from_pretrained(args.model, dtype=getattr(lg, args.dtype))
    tokenizer = Tokenizer.from_pretrained(args.tokenizer or args.model)
    model.config = replace(model.config, tokenizer_size=len(tokenizer))
    say(f"{args.model}: {size_of(model)} in {args.dtype} on {device}")
    return model, tokenizer


def size_of(model: GPT2) -> str:
    return f"{sum(parameter.numel() for parameter in model.parameters()) / 1e6:.2f}M parameters"


def read_prompt(given: str | None) -> str:
    """A prompt of "-" comes from stdin, less its last line end, and so does a missing one if something is piped in."""
    if given == "-" or (given is None and sys.stdin is not None and not sys.stdin.isatty()):
        return sys.stdin.read().removesuffix("\n")
    return given or ""


def encode_prompt(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """An empty prompt starts from end-of-text. A character model has none, and starts from its first character."""
    return tokenizer.encode(prompt) or [tokenizer.eos_token_id or 0]


def generate(args: argparse.Namespace) -> None:
    prompts = [read_prompt(given) for given in args.prompt or [None]]
    model, tokenizer = load(args)
    stop = None if args.ignore_eos else tokenizer.eos_token_id
    names = ("temperature", "top_k", "top_p", "repetition_penalty", "seed", "window_stride")
    ids = [encode_prompt(tokenizer, prompt) for prompt in prompts]
    steps = model.stream(ids, args.max_new_tokens, eos_token_id=stop, **{name: vars(args)[name] for name in names})

    rows: list[list[int]] = [[] for _ in prompts]
    started, arrivals = time.perf_counter(), []

    def first_row() -> Iterator[int]:
        """Fill `rows`, and hand on the tokens of the first as they come."""
        for tokens in steps:
            arrivals.append(time.perf_counter())
            for row, token in zip(rows, tokens, strict=True):
                row += [] if token in (None, stop) else [token]
            if tokens[0] not in (None, stop):
                yield tokens[0]

    for piece in itertools.chain(prompts[:1], tokenizer.decode_stream(first_row()), "\n"):
        print(piece, end="", flush=True)
    for prompt, row in zip(prompts[1:], rows[1:], strict=True):
        print(f"---\n{prompt}{tokenizer.decode(row)}", flush=True)
    count, seconds = sum(map(len, rows)), time.perf_counter() - started
    report = f"{count} tokens in {seconds:.2f} s, {count / seconds:.1f} tokens/s"
    if len(arrivals) > 10:  # the first few include reading the prompt and compiling
        report += f" ({(len(arrivals) - 5) * len(rows) / (arrivals[-1] - arrivals[4]):.1f} after the first five)"
    say(report)


def score(args: argparse.Namespace) -> None:
    model, tokenizer = load(args)
    data, context = TokenData(args.data, tokenizer), args.context or model.config.n_positions
    rows = args.batch_size or max(1, 2048 // context)
    batches = tqdm(data.batches(rows, context), total=math.ceil((len(data) - 1) / (rows * context)), leave=False)
    total, count = evaluate(model, batches)
    loss = total / count
    print(f"loss {loss:.5f}  perplexity {math.inf if loss > 700 else math.exp(loss):.3f}  tokens {count}")


def inspect(args: argparse.Namespace) -> None:
    prompt = read_prompt(args.prompt)
    model, tokenizer = load(args)
    page = inspection_page(model, tokenizer, encode_prompt(tokenizer, prompt), title=args.model)
    Path(args.out).write_text(page, encoding="utf-8")
    print(args.out)


def export(args: argparse.Namespace) -> None:
    title = Path(args.model).resolve().name if os.path.isdir(args.model) else args.model  # a page shows no paths
    nn.models.export_text_page(*load(args), args.out, title)
    print(Path(args.out, "index.html"))
    say(f"To try it: python -m http.server --bind 127.0.0.1 --directory {shlex.quote(args.out)}")


# Training


def setting(default: Any, about: str, least: float = 0) -> Any:
    return field(default=default, metadata={"about": about, "least": least})


@dataclass(frozen=True)
class Settings:
    """What a training run does. Each field is also a flag, and the defaults are the tiny preset."""

    layers: int = setting(2, "transformer blocks", 1)
    heads: int = setting(4, "attention heads", 1)
    width: int = setting(96, "embedding width", 1)
    tokenizer: str = setting("char", "char, bpe (GPT-2's), or the model to take it from")
    context: int = setting(48, "tokens in a training window", 1)
    batch_size: int = setting(16, "windows in a micro-batch, on each rank", 1)
    accumulate: int = setting(1, "micro-batches in a step", 1)
    steps: int = setting(1200, "the step to stop after", 1)
    lr: float = setting(4e-3, "peak learning rate")
    final_lr_ratio: float = setting(0.1, "the share of the peak at which the cosine ends")
    warmup_steps: int = setting(20, "steps of linear warm-up")
    decay_steps: int = setting(0, "the step at which the cosine ends (default: the preset's steps, or --steps if more)")
    beta2: float = setting(0.99, "AdamW's decay rate for squared gradients")
    weight_decay: float = setting(0.1, "weight decay, on matrices only")
    dropout: float = setting(0.0, "dropout probability")
    clip: float = setting(1.0, "largest gradient norm, or 0 for no clipping")
    val_fraction: float = setting(0.1, "the share held out at the end of the data, if there is no --val-data")
    eval_every: int = setting(200, "steps between validations, or 0 for only at the end")
    eval_batches: int = setting(10, "most batches in a validation", 1)
    sample_every: int = setting(0, "steps between samples, or 0 for only at the end")
    sample_tokens: int = setting(300, "tokens in a sample")
    save_every: int = setting(200, "steps between checkpoints, or 0 for only at the end")
    dtype: str = setting("float32", "float32, or bfloat16 for mixed precision: weights and validation stay float32")
    seed: int = setting(0, "decides the starting weights, the order of the data and dropout")

    def __post_init__(self) -> None:
        for each in fields(self):
            value, least = getattr(self, each.name), each.metadata["least"]
            if not isinstance(value, str) and not least <= value < math.inf:
                raise ValueError(f"{flag(each.name)} must be {least} or more, not {value}")
        if self.beta2 >= 1:
            raise ValueError(f"--beta2 must be below 1, not {self.beta2}")
        if self.dtype not in ("float32", "bfloat16"):
            raise ValueError(f"--dtype must be float32 or bfloat16 for training, not {self.dtype}")

    def due(self, every: int, step: int) -> bool:
        return step == self.steps or (every > 0 and step % every == 0)

    def learning_rate(self, step: int) -> float:
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        progress = min(1, (step - self.warmup_steps) / max(1, self.decay_steps - self.warmup_steps))
        return self.lr * (self.final_lr_ratio + (1 - self.final_lr_ratio) * (1 + math.cos(math.pi * progress)) / 2)


# fmt: off
PRESETS = {
    "tiny": Settings(),
    "char": Settings(
        layers=6, heads=6, width=384, context=256, batch_size=64, steps=5000, lr=1e-3, warmup_steps=100,
        weight_decay=0.2, dropout=0.3, eval_every=100, sample_every=1000, sample_tokens=250, save_every=500,
    ),
    "gpt2": Settings(
        layers=12, heads=12, width=768, tokenizer="bpe", context=1024, batch_size=4, accumulate=32, steps=20000,
        lr=6e-4, warmup_steps=700, beta2=0.95, eval_every=250, eval_batches=50, sample_every=1000, sample_tokens=100,
        save_every=250,
    ),
    "finetune": Settings(
        context=1024, batch_size=1, accumulate=8, steps=200, lr=5e-5, warmup_steps=10, beta2=0.95, dropout=0.1,
        eval_every=20, sample_tokens=100, save_every=100,
    ),
}
# fmt: on


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def choose_settings(args: argparse.Namespace, saved: dict[str, Any]) -> Settings:
    """The flags that were given, over the settings of the resumed run or of a preset."""
    shape = ["layers", "heads", "width"]
    fixed = [*shape, "tokenizer", "preset", "init", "out", "overwrite"] if saved else shape if args.init else []
    for name in fixed:
        if vars(args)[name]:
            raise ValueError(f"{flag(name)} cannot be combined with {'--resume' if saved else '--init'}")
    if args.init and args.tokenizer == "char":
        raise ValueError("--tokenizer char would number the characters anew: leave it out, so --init keeps its own")
    given = {each.name: vars(args)[each.name] for each in fields(Settings) if vars(args)[each.name] is not None}
    if saved:
        return Settings(**saved["settings"] | given)
    args.preset = args.preset or ("finetune" if args.init else "tiny")
    preset = PRESETS[args.preset]
    if args.init or any(path.endswith(".bin") for path in args.data or ()):
        given.setdefault("tokenizer", args.init or "bpe")
    # A short run follows the start of the preset's schedule, so that resuming it gives the long run.
    given["decay_steps"] = given.get("decay_steps") or max(preset.steps, given.get("steps", 0))
    return replace(preset, **given)


def python_manual(folder: str) -> str:
    """Write out the one large text that every Python has: its own help topics."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    prose = dict.fromkeys(part for part in paragraphs if sum(map(str.isalpha, part)) > 0.7 * len(part))
    Path(folder, "manual.txt").write_text("\n".join(prose), encoding="utf-8")
    return str(Path(folder, "manual.txt"))


def load_data(args: argparse.Namespace, settings: Settings) -> tuple[Tokenizer, TokenData, TokenData]:
    with tempfile.TemporaryDirectory() as folder:
        files = args.data or [python_manual(folder)]
        if args.resume or settings.tokenizer != "char":
            name = args.resume or (DEFAULT_MODEL if settings.tokenizer == "bpe" else settings.tokenizer)
            tokenizer = Tokenizer.from_pretrained(name)
        elif any(path.endswith(".bin") for path in [*files, *(args.val_data or ())]):
            raise ValueError("a .bin file holds ids and no alphabet: give --tokenizer bpe, or a folder with vocab.json")
        else:
            every_file = [*files, *(args.val_data or ())]
            tokenizer = Tokenizer.from_characters(piece for path in every_file for piece in read_text(path))
        data = TokenData(files, tokenizer)
    if args.val_data:
        return tokenizer, data, TokenData(args.val_data, tokenizer)
    return tokenizer, *data.split(settings.val_fraction)


def build_model(start: str | None, settings: Settings, tokenizer: Tokenizer) -> GPT2:
    common: dict[str, Any] = dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), settings.dropout)
    common |= {"tokenizer_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    if start:
        return GPT2.from_pretrained(start, **common).train()
    lg.manual_seed(settings.seed)
    padded = len(tokenizer) if tokenizer.kind == "char" else math.ceil(len(tokenizer) / 64) * 64  # fills matmul tiles
    common |= {"n_layer": settings.layers, "n_head": settings.heads, "n_embd": settings.width}
    return GPT2(GPT2Config(vocab_size=padded, n_positions=settings.context, **common))


def claim_folder(args: argparse.Namespace) -> RunFolder:
    if args.out is None:
        names = (f"out/{args.preset}" + (f"-{number}" if number > 1 else "") for number in itertools.count(1))
        return RunFolder.create(next(name for name in names if not os.path.lexists(name)))
    if args.init and Path(args.init).resolve() in (Path(args.out).resolve(), Path(args.out, "best").resolve()):
        raise ValueError("--out would replace the model that --init starts from: choose another folder")
    try:
        return RunFolder.create(args.out, overwrite=args.overwrite)
    except FileExistsError as error:
        raise FileExistsError(f"{error}: choose another --out, or use --resume {args.out} or --overwrite") from None


class Trainer:
    """A model and its optimizer, on one rank."""

    def __init__(self, model: GPT2, settings: Settings, world: World, saved: dict[str, Any] | None) -> None:
        self.model, self.settings, self.world = model, settings, world
        world.broadcast_weights(model)
        self.parameters = list(model.parameters())
        matrices, vectors = ([p for p in self.parameters if p.ndim == ndim] for ndim in (2, 1))
        self.optimizer = AdamW([{"params": matrices}, {"params": vectors}])
        if saved:
            self.optimizer.load_state_dict(saved)
        for group, decay in zip(self.optimizer.param_groups, (settings.weight_decay, 0.0), strict=True):
            group.update(betas=(0.9, settings.beta2), weight_decay=decay)
        self.backward, self.update = lg.jit(self._backward), lg.jit(self._update)

    def _backward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        with lg.autocast(inputs.device.type, lg.bfloat16, enabled=self.settings.dtype == "bfloat16"):
            loss = F.cross_entropy(self.model(inputs).flatten(0, 1), targets.flatten()) / self.settings.accumulate
        loss.backward()
        return loss.detach()

    def _update(self) -> Tensor:
        norm = nn.utils.clip_grad_norm_(self.parameters, self.settings.clip or 1e30)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def start_step(self, step: int, data: TokenData) -> tuple[list[Tensor], Tensor]:
        """Queue a step, and give the parts of its loss and its gradient's norm, unread.

        Its data and its dropout follow from the seed and its number, so a resumed run repeats them.
        """
        settings, rank, ranks = self.settings, self.world.rank, self.world.size
        lg.manual_seed(settings.seed * 2**40 + step * ranks + rank)
        rows = settings.batch_size * settings.accumulate * ranks
        inputs, targets = data.sample(rows, settings.context, (settings.seed, step))
        losses = []
        for first in range(rank * settings.batch_size, rows, ranks * settings.batch_size):
            mine = slice(first, first + settings.batch_size)
            losses.append(self.backward(lg.tensor(inputs[mine]), lg.tensor(targets[mine])))
        self.world.average_gradients(self.parameters)
        for group in self.optimizer.param_groups:
            group["lr"] = settings.learning_rate(step)
        return losses, self.update()

    def validate(self, data: TokenData, limit: int) -> float:
        batches = data.batches(self.settings.batch_size, self.settings.context, limit)
        mine = itertools.islice(batches, self.world.rank, None, self.world.size)
        total, count = self.world.sum(evaluate(self.model, mine))
        return total / count

    def sample(self, tokenizer: Tokenizer) -> str:
        start, count = encode_prompt(tokenizer, ""), self.settings.sample_tokens
        with warnings.catch_warnings(action="ignore"):  # that the window slides
            return tokenizer.decode(self.model.stream(start, count, temperature=0.8, seed=self.settings.seed))


@contextmanager
def deferred_interrupts() -> Iterator[list[int]]:
    """A list that Ctrl-C or SIGTERM adds to, so that the step can finish. A second Ctrl-C stops at once."""
    caught: list[int] = []

    def note(number: int, frame: object) -> None:
        caught.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def require_finite(values: dict[str, float], step: int, saved_step: int) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            kept = f"the checkpoint of step {saved_step} is kept" if saved_step else "there is no checkpoint yet"
            raise FloatingPointError(f"{name} is {value} at step {step}, so training stopped and {kept}; lower --lr")


def train(args: argparse.Namespace) -> int:
    with World() as world:
        lg.set_default_device(world.device)
        return train_on(world, args)


def train_on(world: World, args: argparse.Namespace) -> int:
    saved = RunFolder(args.resume).load_state() if args.resume else {}
    settings, step = choose_settings(args, saved), saved.get("step", 0)
    for name in ("data", "val_data"):
        vars(args)[name] = [os.path.abspath(path) for path in vars(args)[name] or saved.get(name, ())]
    tokenizer, train_data, val_data = load_data(args, settings)
    corpus = {"data": args.data, "val_data": args.val_data, "fingerprint": train_data.fingerprint()}
    if saved and saved["fingerprint"] != corpus["fingerprint"]:
        raise ValueError(f"the data differs from what {args.resume} was trained on; to train on new data, use --init")

    model = build_model(args.resume or args.init, settings, tokenizer)
    settings = replace(settings, context=args.context or min(settings.context, model.config.n_positions))
    if settings.context > model.config.n_positions:
        raise ValueError(f"--context {settings.context} is more than the model's {model.config.n_positions}")
    # Data that is too short should fail before a folder is claimed.
    train_data.sample(1, settings.context, 0)
    next(val_data.batches(1, settings.context))
    trainer = Trainer(model, settings, world, saved.pop("optimizer", None))

    run = None  # only rank 0 writes and speaks
    if world.rank == 0:
        run = RunFolder(args.resume) if saved else claim_folder(args)
        run.rewind(step)
        ranks = f"{world.size} ranks of " if world.size > 1 else ""
        say(f"Training {size_of(model)} on {len(train_data):,} tokens on {ranks}{device_name()}, into {run.path}")
        if step >= settings.steps:
            say(f"The run is already at step {step}. To go further, give --steps.")

    step_tokens = settings.batch_size * settings.accumulate * world.size * settings.context
    began = time.perf_counter() - saved.get("seconds", 0)
    saved_step, stopping, unread = step, False, {}
    bar = tqdm(total=max(step, settings.steps), initial=step, unit="step", disable=not run, mininterval=0.5)
    with bar, deferred_interrupts() as interrupts:
        while step < settings.steps and not stopping:
            step += 1
            unread[step] = trainer.start_step(step, train_data)
            stopping = world.sum([len(interrupts)])[0] > 0
            validating = settings.due(settings.eval_every, step)
            saving = settings.due(settings.save_every, step) or stopping

            # Read a step only once the next is under way, so that the device never waits for the host.
            for done in list(unread)[: None if validating or saving else -1]:
                losses, norm = unread.pop(done)
                loss = world.sum([sum(part.item() for part in losses)])[0] / world.size
                metrics = {"loss": loss, "grad_norm": norm.item(), "lr": settings.learning_rate(done)}
                require_finite(metrics, done, saved_step)
                if run:
                    run.log(done, **metrics, seconds=round(time.perf_counter() - began, 3))
                    rate = (bar.format_dict["rate"] or 0) * step_tokens
                    bar.set_postfix_str(f"loss {loss:.4f}, {rate:,.0f} tokens/s", refresh=False)
                    bar.update()

            if validating or saving:  # for a save alone, one batch shows that the newest weights are sound
                val_loss = trainer.validate(val_data, settings.eval_batches if validating else 1)
                require_finite({"val_loss": val_loss}, step, saved_step)
            seconds = round(time.perf_counter() - began, 3)
            if run and validating:
                run.log(step, val_loss=val_loss, seconds=seconds)
                is_best = run.save_if_best(model, tokenizer, val_loss)
                say(f"step {step}: validation loss {val_loss:.4f}" + (", the best so far" if is_best else ""))
            if run and saving:
                state = {"step": step, "seconds": seconds, "settings": asdict(settings), **corpus}
                run.save(model, tokenizer, state | {"optimizer": trainer.optimizer.state_dict()})
            saved_step = step if saving else saved_step
            if run and settings.due(settings.sample_every, step) and step < settings.steps:
                say(trainer.sample(tokenizer))

    if run and stopping:
        say(f"Stopped and saved at step {step}. Go on with: train --resume {run.path}")
    elif run:
        print(trainer.sample(tokenizer), flush=True)
        say(f"The last model is in {run.path}, and the best (validation loss {run.best_loss:.4f}) in {run.best_path}")
    if run:
        run.plot()
    return 130 if stopping else 0


# The command line


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, about: str) -> Any:
        sub = commands.add_parser(name, help=about, description=about)
        sub.set_defaults(run=run)
        if run is not train:
            sub.add_argument("--model", default=DEFAULT_MODEL, help="a folder or a hub name (default: %(default)s)")
            sub.add_argument("--tokenizer", help="the model to take the tokenizer from, if not --model")
            sub.add_argument("--dtype", default="float32", choices=("float32", "float16", "bfloat16"))
        return sub.add_argument

    add = command("generate", generate, "continue a prompt")
    add("--prompt", action="append", help="text, or - for stdin; repeat it for a batch")
    add("--max-new-tokens", type=int, default=100, help="default: %(default)s")
    add("--temperature", type=float, default=0.8, help="0 is greedy (default: %(default)s)")
    add("--top-k", type=int, default=40, help="draw from this many tokens, or 0 for all (default: %(default)s)")
    add("--top-p", type=float, default=1.0, help="draw from the fewest tokens that have this much probability")
    add("--repetition-penalty", type=float, default=1.0, help="above 1, discourages tokens already in the text")
    add("--seed", type=int, help="makes the draws repeatable")
    add("--ignore-eos", action="store_true", help="go on past end-of-text")
    add("--window-stride", type=int, help="tokens to drop when the context is full (default: a quarter of it)")

    add = command("train", train, "train a new model, fine-tune one, or resume a run")
    add("--data", nargs="+", action="extend", help="text files or uint16 .bin files (default: Python's help text)")
    add("--val-data", nargs="+", action="extend", help="files to validate on (default: the end of the data)")
    add("--preset", choices=PRESETS, help="default: tiny, or finetune with --init")
    add("--init", help="a folder or a hub name to fine-tune")
    add("--out", help="the run's folder (default: a new one in out/)")
    add("--overwrite", action="store_true", help="replace a run that is in --out")
    add("--resume", help="the folder of a run to go on with")
    for each in fields(Settings):
        add(flag(each.name), type=type(each.default), help=each.metadata["about"])

    add = command("eval", score, "print a model's loss and perplexity on some data")
    add("--data", nargs="+", action="extend", required=True, help="text files or uint16 .bin files")
    add("--context", type=int, help="tokens in a window (default: the model's context)")
    add("--batch-size", type=int, help="windows in a batch (default: 2048 tokens' worth)")

    add = command("inspect", inspect, "write a page of each token's surprisal and the attention maps")
    add("--prompt", help="text, or - for stdin")
    add("--out", default="inspect.html", help="default: %(default)s")

    add = command("export", export, "write a page that generates text in the browser, on WebGPU")
    add("--out", default="out/page", help="the page's folder (default: %(default)s)")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> int:
    for stream, encoding in ((sys.stdin, "utf-8-sig"), (sys.stdout, "utf-8"), (sys.stderr, "utf-8")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="strict" if stream is sys.stdin else "replace")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(newline=None)  # each kind of line end becomes \n, as in data files
    warnings.formatwarning = lambda message, *_, **__: f"\nnote: {message}\n"
    args = parse_arguments(argv)
    try:
        return int(args.run(args) or 0)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # whoever read the output has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, IndexError, RuntimeError, ArithmeticError, MemoryError) as error:
        say(f"error: {error}")
        return 3 if isinstance(error, ConnectionError) else 1


if __name__ == "__main__":
    sys.exit(main())
