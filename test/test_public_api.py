"""Nothing public is ever withdrawn: the API is held to the record in `public_api.json`."""

import argparse

import pytest
from support import public_api
from support.public_api import breaks, describe_call, describe_class, describe_parser

import lazygrad as lg


def test_programs_written_for_the_recorded_api_still_work_and_additions_are_recorded():
    recorded, found = public_api.recorded(), public_api.describe()
    assert breaks(recorded, found) == []
    new = [name for name, words in public_api.worth_recording(found).items() if recorded.get(name) != words]
    assert new == [], "run python test/support/public_api.py"


def test_withdrawing_from_the_real_api_is_noticed(monkeypatch):
    monkeypatch.delattr(lg.Tensor, "__rmatmul__")
    monkeypatch.delattr(lg.nn.Module, "eval")
    monkeypatch.setattr(lg.Tensor, "grad", property(lg.Tensor.grad.fget))
    monkeypatch.setattr(lg, "__all__", [name for name in lg.__all__ if name != "tanh"])
    monkeypatch.setattr(lg, "tril", lambda input, diagonal=1: None)
    assert {
        "lazygrad.Tensor.__rmatmul__: withdrawn",
        "lazygrad.Tensor.grad: no longer true: can be set",
        "lazygrad.nn.Module.eval: withdrawn",
        "lazygrad.tanh: withdrawn",
        "lazygrad.tril: diagonal=0 became diagonal=1",
    } <= set(breaks(public_api.recorded(), public_api.describe()))


@pytest.mark.parametrize(
    ("old", "new", "is_break"),
    [
        ("a, b", "a", True),
        ("a, b", "a, c", True),
        ("a, b", "b, a", True),
        ("a, b", "a, *, b", True),
        ("a, b", "a, b, /", True),
        ("a, b=1", "a, b", True),
        ("a, b=1", "a, b=2", True),
        ("a=1, /", "a, /", True),
        ("a, *, b=1", "a", True),
        ("a", "a, b", True),
        ("a", "a, *, b", True),
        ("a, b=1", "a, c=0, b=1", True),
        ("*sizes", "first=0, *sizes", True),
        ("a, *sizes", "a", True),
        ("a, **options", "a", True),
        ("a", "a, b=1, *, c=2", False),
        ("a, b", "a, b=1", False),
        ("a, *, b=1, c=2", "a, c=2, *, b=1", False),
        ("a, /", "b", False),
        ("*sizes", "*shape, dtype=None", False),
    ],
)
def test_a_changed_signature_is_judged(old, new, is_break):
    before, after = ({"f": describe_call(eval(f"lambda {parameters}: None"))} for parameters in (old, new))
    assert bool(breaks(before, after)) == is_break


def test_a_class_keeps_its_bases():
    before, after = (describe_class("C", type("C", bases, {})) for bases in ((ValueError,), (Exception,)))
    assert breaks(before, after) == ["C is a ValueError: withdrawn"]


@pytest.mark.parametrize(
    ("flag", "changes", "is_break"),
    [
        ("--type", {}, True),
        ("--dtype", {"default": "half"}, True),
        ("--dtype", {"choices": ["float"]}, True),
        ("--dtype", {"required": True}, True),
        ("--dtype", {"choices": ["float", "half", "brain"]}, False),
    ],
)
def test_a_changed_flag_is_judged(flag, changes, is_break):
    def described(flag, **options):
        parser = argparse.ArgumentParser()
        command = parser.add_subparsers().add_parser("run")
        command.add_argument(flag, **{"default": "float", "choices": ["float", "half"], **options})
        return describe_parser("python tool", parser)

    assert bool(breaks(described("--dtype"), described(flag, **changes))) == is_break
