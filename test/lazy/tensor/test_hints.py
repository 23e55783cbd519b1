"""The errors that ported code meets name their real cause."""

import numpy as np
import pytest
from support.against_torch import table

import lazygrad as lg
import lazygrad.nn.functional as F
from lazygrad import Tensor, nn

# Each of these works in PyTorch.
CONSTRUCTED = table("""
nn.Parameter(Tensor(3))    Tensor(3).uniform_()    nn.init.normal_(Tensor(3))    Tensor(3)[1]    len(Tensor(3))
Tensor(3).view(1, 3)    Tensor(3).zero_().copy_(x)    Tensor([1, 2]).mean()    Tensor([1, 2]).softmax(0)
Tensor([0]).add_(0.5)    Tensor([1, 2]).requires_grad_()    nn.Linear(2, 1)(Tensor(np.ones(2)))
nn.Linear(4, 1)(lg.cat([Tensor([1, 2]) * 2, Tensor([3, 4])])[None])    nn.Conv1d(1, 1, 1)(Tensor([[1, 2]]))
nn.LSTM(2, 1)(Tensor([[1, 2]]))    F.cross_entropy(Tensor([1, 2]), lg.tensor(0))    F.softplus(Tensor([1]))
1.0 - Tensor(np.zeros(2, bool))
""")
GIVEN_PYTORCHS = table("""
x + theirs    theirs * x    x == theirs    x @ theirs    x[theirs.long()]    lg.cat([x, theirs])    nn.Parameter(theirs)
nn.Linear(3, 1)(theirs)    F.conv1d(x[None], theirs[None, None])    x.copy_(theirs)    lg.optim.SGD([theirs])
nn.Linear(3, 1, False).load_state_dict({"weight": theirs[None]})    lg.save({"w": theirs}, "never written")
nn.Sequential(torch.nn.ReLU())    x.requires_grad_().backward(theirs)    lg.distributions.Normal(theirs, 1)
""")


@pytest.mark.parametrize("snippet", CONSTRUCTED)
def test_an_error_names_the_constructor(snippet):
    with pytest.raises(Exception, match=r"where PyTorch's .*: use FloatTensor"):
        eval(snippet, {"Tensor": Tensor, "F": F, "lg": lg, "nn": nn, "np": np, "x": lg.ones(3)})


def test_the_note_follows_a_move(device):
    with pytest.raises(RuntimeError, match="FloatTensor"):
        Tensor([1, 2]).cpu().mean()


def test_other_errors_do_not():
    labels = Tensor([1, 0])
    assert (labels.dtype, Tensor(3).item()) == (lg.int64, 3)
    for mistake in (lambda: lg.tensor([1, 2]).mean(), lambda: (labels * 0.5).view(3), lambda: Tensor([1.0]).view(2)):
        with pytest.raises(RuntimeError) as caught:
            mistake()
        assert "FloatTensor" not in str(caught.value)
    with pytest.raises(TypeError, match="use empty"):
        Tensor(3, 4)


@pytest.mark.parametrize("snippet", GIVEN_PYTORCHS)
def test_pytorchs_own_objects_are_named(torch, snippet):
    with pytest.raises(Exception, match=r"PyTorch (Tensor|ReLU) .*torch_device"):
        eval(snippet, {"F": F, "lg": lg, "nn": nn, "torch": torch, "x": lg.ones(3), "theirs": torch.ones(3)})
