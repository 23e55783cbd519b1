"""Doing the same on the CPU and on the device."""

import copy

import torch
from torch.utils._pytree import tree_map_only

import lazygrad as lg


def to(device, value):
    return tree_map_only(torch.Tensor, lambda x: x.to(device, copy=True), value)


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(to("cpu", actual), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_same_on_both(program, tolerance=1e-5):
    """`program` takes a device. It draws its random numbers on the CPU."""
    results = []
    for device in (torch.device("cpu"), lg.torch_device()):
        torch.manual_seed(0)
        results.append(program(device))
    assert_close(results[1], results[0], tolerance)


def twins(model):
    """The model, and a copy on the device."""
    return model, copy.deepcopy(model).to(lg.torch_device())


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}
