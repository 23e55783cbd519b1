import copy
import gc
from collections import OrderedDict

import numpy as np
import pytest

import lazygrad as lg
from lazygrad import nn


def build(lib):
    class Net(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = lib.nn.Embedding(7, 4, padding_idx=0)
            self.body = lib.nn.Sequential(lib.nn.Linear(4, 4), lib.nn.GELU(), lib.nn.LayerNorm(4), lib.nn.Dropout(0.0))
            self.more = lib.nn.ModuleList([lib.nn.Linear(4, 4, bias=False), self.body[0]])
            self.head = lib.nn.Linear(4, 7)
            self.head.weight = self.table.weight
            self.gain = lib.nn.Parameter(lib.ones(4))
            self.register_buffer("counts", lib.arange(3))
            self.register_buffer("scratch", lib.ones(2), persistent=False)

        def forward(self, ids):
            x = self.body(self.table(ids))
            for layer in self.more:
                x = layer(x)
            return self.head(x * self.gain)

    return Net()


@pytest.mark.parametrize("walk", ["named_parameters", "named_buffers", "named_modules", "named_children"])
def test_walks_in_pytorchs_order(torch, walk):
    ours, theirs = ([name for name, _ in getattr(build(lib), walk)()] for lib in (lg, torch))
    assert ours == theirs


def test_outputs_and_gradients_match_pytorch(torch):
    ours, theirs = build(lg), build(torch)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({name: lg.tensor(value.numpy()) for name, value in theirs.state_dict().items()})
    losses = []
    for lib, net in ((lg, ours), (torch, theirs)):
        loss = lib.nn.CrossEntropyLoss()(net(lib.tensor([1, 0, 6, 1])), lib.tensor([2, 3, -100, 0]))
        loss.backward()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        np.testing.assert_allclose(mine.grad.numpy(), other.grad.numpy(), atol=1e-5)


def test_writes_to_the_state_dict_show_through():
    layer = nn.Linear(2, 2)
    layer.state_dict()["weight"].copy_(lg.eye(2))
    layer.weight.data.mul_(2)
    assert layer.weight.tolist() == [[2, 0], [0, 2]]


def test_load_state_dict_copies_and_can_swap():
    layer = nn.LayerNorm(2)
    own = layer.state_dict()
    layer.load_state_dict({"weight": own["bias"], "bias": own["weight"]})
    assert (layer.weight.tolist(), layer.bias.tolist()) == ([0, 0], [1, 1])
    source = lg.full((2,), 5.0)
    assert layer.load_state_dict({"bias": source, "other": source}, strict=False) == (["weight"], ["other"])
    source.zero_()
    assert layer.bias.tolist() == [5, 5]


def test_a_failed_load_names_every_problem_and_changes_nothing():
    net = nn.Sequential(nn.LayerNorm(2), nn.LayerNorm(2))
    state = {"0.weight": lg.zeros(2), "0.bias": lg.zeros(3), "1.weight": [0, 0], "extra": lg.zeros(1)}
    with pytest.raises(
        RuntimeError, match=r"(?s)missing keys: 1.bias.*extra.*0.bias: given \(3,\).*1.weight is a list"
    ):
        net.load_state_dict(state)
    assert net[0].weight.tolist() == [1, 1]


def test_to_keeps_ties_objects_gradients_and_integers(device):
    net = build(lg).to("numpy")
    weight = net.table.weight
    before = weight.numpy()
    weight.grad = lg.ones_like(weight)
    assert net.to(device, lg.float16) is net
    assert net.head.weight is net.table.weight is weight and weight.requires_grad and weight.is_leaf
    assert {(t.dtype, str(t.device)) for t in [*net.parameters(), net.scratch, weight.grad]} == {(lg.float16, device)}
    assert (net.counts.dtype, str(net.counts.device)) == (lg.int64, device)
    np.testing.assert_array_equal(weight.numpy(), before.astype(np.float16))
    with pytest.raises(TypeError, match="floating-point"):
        net.to(lg.int32)


def test_to_keeps_shared_memory_shared():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    second.weight.data = first.weight.data
    nn.Sequential(first, second).half()
    first.weight.data.zero_()
    assert second.weight.tolist() == [[0, 0], [0, 0]]


def test_deepcopy_is_independent_and_still_tied():
    net = build(lg)
    twin = copy.deepcopy(net)
    assert twin.head.weight is twin.table.weight is dict(twin.named_parameters())["table.weight"]
    assert isinstance(twin.gain, nn.Parameter)
    twin.gain.data.zero_()
    assert net.gain.tolist() == [1] * 4


def test_bad_assignments_raise():
    class Forgetful(nn.Module):
        def __init__(self):
            self.layer = nn.GELU()

    with pytest.raises(AttributeError, match=r"Module.__init__"):
        Forgetful()
    with pytest.raises(TypeError, match="as parameter 'weight'"):
        nn.Linear(1, 1).weight = lg.ones(1, 1)
    with pytest.raises(KeyError, match="already exists"):
        nn.Linear(1, 1).register_buffer("weight", lg.ones(1))
    with pytest.raises(TypeError, match="as submodule"):
        nn.Sequential([nn.GELU()])
    with pytest.raises(NotImplementedError, match="ModuleList has no forward"):
        nn.ModuleList()(1)


def test_containers_act_as_lists():
    a, b, c = nn.GELU(), nn.Dropout(), nn.Linear(1, 1)
    layers = nn.ModuleList([a, b])
    layers.insert(0, c)
    assert list(layers) == [c, a, b] and list(layers.state_dict()) == ["0.weight", "0.bias"]
    assert layers.pop(1) is a and list(layers[::-1]) == [b, c] and layers[-1] is b
    with pytest.raises(IndexError):
        layers[2]
    named = nn.Sequential(OrderedDict(first=a, second=c))
    assert named.second is c and list(named[1:].state_dict()) == ["second.weight", "second.bias"]
    assert repr(named).splitlines()[2] == "  (second): Linear(in_features=1, out_features=1, bias=True)"


def test_jit_follows_modes_loads_and_swaps():
    net = nn.Sequential(nn.Linear(1, 64, bias=False), nn.Dropout(0.5))
    run, x = lg.jit(net), lg.ones(1)

    def values():
        return [set(run(x).tolist()) for _ in range(3)][-1]

    nn.init.ones_(net[0].weight)
    assert values() == {0, 2}
    net.eval()
    assert values() == {1}
    net.load_state_dict({"0.weight": lg.full((64, 1), 3.0)})
    assert values() == {3}
    net[0].weight = nn.Parameter(lg.full((64, 1), 4.0))
    assert values() == {4}


@pytest.mark.parametrize("name", ["xavier_uniform_", "xavier_normal_", "kaiming_uniform_", "kaiming_normal_"])
def test_init_has_pytorchs_spread(torch, name):
    lg.manual_seed(0)
    torch.manual_seed(0)
    ours, theirs = (getattr(lib.nn.init, name)(lib.nn.Parameter(lib.empty(60, 20, 9))) for lib in (lg, torch))
    assert ours.numpy().std() == pytest.approx(theirs.std().item(), rel=0.03)
    assert ours.is_leaf


def test_writing_to_the_registries_replaces_members():
    net = nn.ModuleDict({"layer": nn.ReLU()})
    net._modules["layer"] = nn.Linear(1, 1, bias=False)
    net.layer._parameters["weight"] = nn.Parameter(lg.tensor([[3.0]]))
    assert net.layer(lg.tensor([-2.0])).item() == -6
    assert "layer" in dir(net)


def test_a_member_cannot_hide_behind_a_class_attribute():
    with pytest.raises(KeyError, match="already exists"):
        nn.Module().train = nn.ReLU()


def test_a_failing_property_shows_its_own_error():
    class Net(nn.Module):
        @property
        def width(self):
            return self.misspelt

    with pytest.raises(AttributeError, match="misspelt"):
        _ = Net().width


def test_to_accepts_a_memory_format():
    net = nn.Linear(1, 1)
    assert net.to(memory_format=lg.channels_last) is net


def test_a_module_that_holds_its_parent_raises_instead_of_hanging():
    net = nn.Sequential(nn.Linear(1, 1))
    net[0].parent = net
    assert len(list(net.parameters())) == 2
    with pytest.raises(RecursionError, match=r"holds itself, as '0\.parent'"):
        net.state_dict()


@pytest.mark.parametrize("method", ["get_extra_state", "state_dict"])
def test_state_that_is_left_out_gets_a_warning(method):
    net = nn.Sequential(type("Custom", (nn.Linear,), {method: lambda self, **options: {}})(1, 1))
    with pytest.warns(UserWarning, match="only Custom's tensors"):
        assert list(net.state_dict()) == ["0.weight", "0.bias"]


def test_a_buffer_registers_itself_when_it_is_assigned():
    module = nn.Module()
    module.kept, module.scratch = nn.Buffer(lg.ones(2)), nn.Buffer(lg.ones(1), persistent=False)
    module.kept = module.kept + 1
    for each in (module.half(), copy.deepcopy(module)):
        assert [name for name, _ in each.named_buffers()] == ["kept", "scratch"] and not list(each.parameters())
        assert {name: value.tolist() for name, value in each.state_dict().items()} == {"kept": [2, 2]}
        assert each.scratch.dtype is lg.float16


def test_a_forward_pass_collects_rarely_and_leaves_the_collector_as_it_was():
    class Failing(nn.Module):
        def forward(self, x):
            raise ValueError(gc.get_threshold()[0])

    before = gc.get_threshold()
    with pytest.raises(ValueError) as caught:
        nn.Sequential(Failing())(None)
    assert caught.value.args[0] > before[0] and gc.get_threshold() == before
