"""Describes the public API, and finds what a change would take from programs written against the recorded one.

`python test/support/public_api.py` adds what is new to `test/public_api.json`. It refuses to record a break.

A description maps each name to a list of words. For something callable these are its parameters, as Python prints
them, and "()". For anything else they are facts, such as "can be set", that must stay true.
"""

import argparse
import importlib
import inspect
import json
import pkgutil
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import lazygrad as lg
from lazygrad import examples

TESTS = Path(__file__).parent.parent
RECORD = TESTS / "public_api.json"
_DOCUMENTED = runpy.run_path(str(TESTS.parent / "docs" / "make_api.py"))["MODULES"]
_ALIASES = (".utils", ".optim.optimizer", ".utils.data.dataloader", ".utils.data.dataset", ".utils.data.sampler")
_CALLABLE = "()"
_NOT_OPERATORS = {
    f"__{name}__" for name in ("init", "new", "post_init", "getattr", "setattr", "delattr", "reduce", "annotate_func")
}


def describe_call(function, skip_first=False):
    """The parameters, less annotations and private names, with "/" and "*" where Python would print them."""
    words, last_kind = [_CALLABLE], None
    for each in list(inspect.signature(function).parameters.values())[skip_first:]:
        if each.name.startswith("_"):
            continue
        if each.kind is each.KEYWORD_ONLY and last_kind not in (each.KEYWORD_ONLY, each.VAR_POSITIONAL):
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*args", each.VAR_KEYWORD: "**kwargs"}
        name = "/" if each.kind is each.POSITIONAL_ONLY else each.name
        default = "" if each.default is each.empty else "=" + re.sub(" at 0x[0-9a-fA-F]+", "", repr(each.default))
        words.append(stars.get(each.kind, name + default))
        last_kind = each.kind
    return words


def describe_class(name, cls, public=()):
    """The constructor, the bases and every member, inherited or not."""
    makers = [vars(base).get(maker) for base in cls.__mro__[:-1] for maker in ("__init__", "__new__")]
    maker = next((inspect.unwrap(each) for each in makers if each), None)
    found = {name: describe_call(maker, skip_first=True) if inspect.isfunction(maker) else [_CALLABLE]}
    for base in cls.__mro__[1:-1]:
        if base in public or base.__module__ == "builtins":
            found[f"{name} is a {base.__name__}"] = []
    for member_name in dir(cls):
        member = inspect.getattr_static(cls, member_name)
        function = getattr(member, "__func__", member)
        is_ours = inspect.isfunction(function) and function.__module__.startswith("lazygrad")
        if member_name.startswith("_"):
            if is_ours and member_name.endswith("__") and member_name not in _NOT_OPERATORS:
                found[f"{name}.{member_name}"] = []  # Python passes an operator's arguments by position
        elif is_ours:
            found[f"{name}.{member_name}"] = describe_call(function, not isinstance(member, staticmethod))
        elif isinstance(member, property):
            found[f"{name}.{member_name}"] = ["can be set"] * bool(member.fset)
        elif not callable(function):
            found[f"{name}.{member_name}"] = []
    return found


def describe_parser(name, parser):
    """Each subcommand, flag and positional argument of a command line."""
    found, positional = {name: [_CALLABLE]}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                found |= describe_parser(f"{name} {command}", inner)
            continue
        if action.required:
            found[name].append(action.option_strings[0] if action.option_strings else f"<{positional}>")
        default = action.default.as_posix() if isinstance(action.default, Path) else action.default
        facts = [f"default {default}", f"nargs {action.nargs}", *(f"takes {each}" for each in action.choices or ())]
        for flag in action.option_strings or [f"<{positional}>"]:
            found[f"{name} {flag}"] = facts
        positional += not action.option_strings
    return found


class _Parsing(BaseException):
    """Carries a program's parser out of its `main`, before any work starts."""


def _parser_of(module_name):
    def stop(parser, *_):
        raise _Parsing(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
            importlib.import_module(module_name).main([])
    except _Parsing as parsing:
        return parsing.args[0]
    raise AssertionError(f"{module_name} parsed no arguments")


def _results():
    """Objects that public functions return, whose classes have no public name."""
    x = lg.ones(2, device="numpy").requires_grad_()
    plan = lg.explain(x + 1)
    return {
        "stats()": lg.stats(),
        "devices()[0]": lg.devices()[0],
        "explain()": plan,
        "explain().kernels[0]": plan.kernels[0],
        "finfo()": lg.finfo(lg.float32),
        "iinfo()": lg.iinfo(lg.int32),
        "device()": x.device,
        "float32": lg.float32,
        "max()": x.max(0),
        "Tensor.register_hook()": x.register_hook(print),
    }


def describe():
    """The whole public API as it is now."""
    paths = [f"lazygrad{suffix}" for suffix in (*_DOCUMENTED, *_ALIASES)]
    modules = {path: importlib.import_module(path) for path in paths}
    values = {f"{path}.{name}": getattr(module, name) for path, module in modules.items() for name in module.__all__}
    public = {value for value in values.values() if inspect.isclass(value)}
    found = {}
    for name, value in values.items():
        if inspect.isclass(value):
            found |= describe_class(name, value, public)
        else:
            found[name] = describe_call(value) if callable(value) else []
    for name, result in _results().items():
        for attribute in dir(result):
            if not attribute.startswith("_") and not hasattr(tuple, attribute):
                value = getattr(result, attribute)
                found[f"lazygrad.{name}.{attribute}"] = describe_call(value) if inspect.ismethod(value) else []
    programs = [each.name for each in pkgutil.iter_modules(examples.__path__, "lazygrad.examples.")]
    for program in ("lazygrad.__main__", *programs):
        if hasattr(importlib.import_module(program), "main"):
            found |= describe_parser(f"python -m {program.removesuffix('.__main__')}", _parser_of(program))
    return found


def worth_recording(found):
    """Without the members that a class has unchanged from a public base, under which they are recorded."""
    classes = {name.rpartition(".")[2]: name for name, words in found.items() if words[:1] == [_CALLABLE]}
    bases = {}
    for name in found:
        cls, _, base = name.partition(" is a ")
        if base in classes:
            bases.setdefault(cls, []).append(classes[base])

    def is_inherited(name):
        cls, _, member = name.rpartition(".")
        return any(found.get(f"{base}.{member}") == found[name] for base in bases.get(cls, ()))

    return {name: words for name, words in found.items() if not is_inherited(name)}


def _positional(words):
    end = next((at for at, word in enumerate(words) if word.startswith("*")), len(words))
    return [word.partition("=")[0] for word in words[1:end]]


def _call_breaks(old, new):
    before, after = _positional(old), _positional(new)
    for position, name in enumerate(before):
        if position >= len(after) or name not in ("/", after[position]):
            yield f"argument {position + 1} is no longer {name}"
    if "*args" in old and len(after) > len(before):
        yield f"{after[len(before)]} takes what went to *args"
    named_now = {word.partition("=")[0]: word for word in new}
    for position, word in enumerate(old):
        name, has_default, default = word.partition("=")
        now = (new[position] if position < len(new) else None) if name == "/" else named_now.get(name)
        if now is None and name not in ("*", *before):
            yield f"{name} is gone"
        elif now is not None and has_default and now.partition("=")[2] != default:
            yield f"{word} became {now}"
    known = {word.partition("=")[0] for word in old} | set(after[: len(before)])
    yield from (
        f"{word} is new and required" for word in new if "=" not in word and word[0] != "*" and word not in known
    )


def breaks(recorded, found):
    """A line for each way in which a program that was written for `recorded` could fail on `found`."""
    lines = []
    for name, old in recorded.items():
        new = found.get(name)
        if new is None:
            lines.append(f"{name}: withdrawn")
        elif name.startswith("python ") and old[:1] == [_CALLABLE]:
            lines += [f"{name}: {word} is now required" for word in new if word not in old]
        elif old[:1] == new[:1] == [_CALLABLE]:
            lines += [f"{name}: {how}" for how in _call_breaks(old, new)]
        else:
            lines += [f"{name}: no longer true: {fact}" for fact in old if fact not in new]
    return lines


def recorded():
    return json.loads(RECORD.read_text(encoding="utf-8"))


def main():
    old, found = recorded(), describe()
    if broken := breaks(old, found):
        sys.exit("\n".join(["These would break programs, so nothing was recorded:", *broken]))
    record = {name: found[name] for name in sorted({*old, *worth_recording(found)})}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(words)}" for name, words in record.items())
    RECORD.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
