"""`jit` notices every change to the Python state that a function can reach, and replays through any other."""

import argparse
import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import gc
import importlib
import operator
import os
import pickle
import random
import sys
import threading
import types
import warnings
import weakref
from queue import SimpleQueue

import numpy as np
import pytest
from support.jit import Counted, same_with_and_without_jit

import lazygrad as lg
from lazygrad import nn

pytestmark = pytest.mark.filterwarnings("ignore:jit has recorded")


def test_a_rate_that_the_function_sets(device):
    w = lg.zeros((), requires_grad=True)
    optimizer = lg.optim.SGD([w], lr=1)

    @lg.jit
    def step(lr):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        (-w).backward()
        optimizer.step()

    for lr in (1, 1, 100, 100, 1, 1):
        step(lr)
    assert w.item() == 204


@dataclasses.dataclass
class Settings:
    beta: float = 0
    unused: int = 0


class Plain:
    beta = 0


class Slotted:
    __slots__ = ("beta",)


@pytest.mark.parametrize("kind", [Plain, Slotted, Settings, types.SimpleNamespace, argparse.Namespace])
def test_an_attribute_of_an_argument(device, kind):
    scaled, settings, results = lg.jit(lambda x, c: x * c.beta), kind(), []
    for settings.beta in (1, 2, 3):
        results.append(scaled(lg.ones(()), settings).item())
    assert results == [1, 2, 3]


class Batch(dict):
    def weighted(self):
        return self["x"] * self.weight


def test_an_attribute_of_a_dict_that_is_passed():
    weighted = lg.jit(Batch.weighted)
    for weight in (1, 2, lg.tensor(3), lg.tensor(4)):
        batch = Batch(x=lg.ones(()))
        batch.weight = weight
        assert weighted(batch).item() == weight


class Descent(lg.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @lg.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                param -= group["lr"] * param.grad


@pytest.mark.parametrize("inside", [False, True], ids=["schedule outside", "schedule inside"])
@pytest.mark.parametrize("make_rate", [float, lg.tensor])
def test_a_users_optimizer_follows_its_schedule(device, make_rate, inside):
    w = lg.zeros((), requires_grad=True)
    optimizer = Descent([w], make_rate(1.0))
    schedule = lg.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    @Counted
    def step():
        optimizer.zero_grad()
        (-w).backward()
        optimizer.step()
        if inside:
            schedule.step()

    jitted = lg.jit(step)
    for _ in range(10):
        jitted()
        if not inside:
            schedule.step()
    assert w.item() == 2 - 2**-9
    assert make_rate is float or inside or step.calls == 1


def test_a_counter_decides_when_to_step(device):
    w, n = lg.zeros((), requires_grad=True), 0
    optimizer = lg.optim.SGD([w], lr=1)

    @lg.jit
    def step():
        nonlocal n
        (-w).backward()
        n += 1
        if n % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()

    for _ in range(9):
        step()
    assert (n, w.item()) == (9, 8)


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.k, self.pos = lg.zeros(5), 0

    def forward(self, x):
        self.k[self.pos] = x
        self.pos += 1


def through_a_queue(cache):
    queue = SimpleQueue()
    queue.put(cache)

    def append(x):
        held = queue.get()
        queue.put(held)
        held(x)

    return append


@pytest.mark.parametrize("route", [lambda cache: cache, lambda cache: cache.forward, through_a_queue])
def test_a_module_that_keeps_its_position(device, route):
    cache = Cache()
    append = lg.jit(route(cache))
    for value in range(1, 6):
        append(lg.tensor(float(value)))
    assert cache.k.tolist() == [1, 2, 3, 4, 5]


def test_a_second_fold_trains_the_new_model_and_frees_the_old(device):
    @lg.jit
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    weights = []
    for _ in range(2):
        model = nn.Linear(2, 1, bias=False)
        optimizer, start = lg.optim.SGD(model.parameters(), lr=1), model.weight.numpy()
        weights.append(weakref.ref(model.weight))
        for _ in range(3):
            step(lg.ones(2))
        np.testing.assert_allclose(model.weight.numpy(), start - 3, rtol=1e-6)
    gc.collect()
    assert weights[0]() is None


# Each is (set-up, the value as the function reads it, how it is changed to `v`).
ROUTES = {
    "global": ("n = 0", "n", "n = v"),
    "global of a helper": ("n = 0\ndef helper(): return n", "helper()", "n = v"),
    "replaced helper": ("helper = lambda: 0", "helper()", "helper = eval(f'lambda: {v}')"),
    "reloaded helper": ("helper = lambda: 0", "helper()", "helper.__code__ = eval(f'lambda: {v}').__code__"),
    "shadowed builtin": ("abs = lambda: 0", "abs()", "abs = eval(f'lambda: {v}')"),
    "deep": ("a = NS(b={'c': [NS(d=(NS(e=0),))]})", "a.b['c'][0].d[0].e", "a.b['c'][0].d[0].e = v"),
    "computed key": ("a = {'k': NS(b=0)}", "a['K'.lower()].b", "a['k'].b = v"),
    "dict method": ("a = {}", "a.get('k', 0)", "a['k'] = v"),
    "loop": ("a = [NS(b=0), NS(b=0)]", "sum(each.b for each in a)", "a[1].b = v"),
    "longer list": ("a = []", "len(a)", "a[:] = [0] * v"),
    "long list": ("a = [0] * 5000", "sum(a)", "a[4500] = v"),
    "set": ("a = {0}", "max(a)", "a.clear(); a.add(v)"),
    "deque": ("a = collections.deque([0], 1)", "a[0]", "a.append(v)"),
    "user dict": ("a = collections.UserDict(k=0)", "a['k']", "a['k'] = v"),
    "default dict": ("a = collections.defaultdict(int)", "a['k']", "a['k'] = v"),
    "named tuple": ("a = collections.namedtuple('A', 'b')(NS(c=0))", "a.b.c", "a.b.c = v"),
    "either": ("a, b = NS(c=0), NS(c=0)", "(a if x.ndim == 0 else b).c", "a.c = v"),
    "or": ("a, b = NS(c=0), None", "(b or a).c", "a.c = v"),
    "passed on": ("a = NS(b=0)\ndef helper(c): return c.b", "helper(a)", "a.b = v"),
    "returned": ("a = NS(b=0)\ndef helper(): return a", "helper().b", "a.b = v"),
    "default": ("a = [0]\ndef helper(c=a): return c[0]\ndel a", "helper()", "helper.__defaults__[0][0] = v"),
    "getattr": ("a = NS(b=0)", "getattr(a, 'B'.lower())", "a.b = v"),
    "method by name": ("n = 0\nclass A:\n def b(self): return n\na = A()", "getattr(a, 'B'.lower())()", "n = v"),
    "name in parts": ("a, c = NS(bb=0), 'b'", "getattr(a, 'b' + c)", "a.bb = v"),
    "getattr renamed": ("a, get = NS(b=0), getattr", "get(a, 'b')", "a.b = v"),
    "format": ("a = NS(b=0)", "int('{0.b}'.format(a))", "a.b = v"),
    "replaced default": ("def helper(c=0): return c", "helper()", "helper.__defaults__ = (v,)"),
    "keyword default": ("def helper(*, c=0): return c", "helper()", "helper.__kwdefaults__['c'] = v"),
    "array of objects": ("a = np.array([NS(b=0)])", "a[0].b", "a[0].b = v"),
    "factory": ("n = 0; a = collections.defaultdict(lambda: n)", "a.copy()['k']", "n = v"),
    "new attribute": ("a = NS()", "getattr(a, 'b', 0)", "a.b = v"),
    "vars": ("a = NS(b=0)", "sum(vars(a).values())", "a.b = v"),
    "attrgetter": ("a, get = NS(b=0), operator.attrgetter('b')", "get(a)", "a.b = v"),
    "partial": ("a = NS(b=0); get = functools.partial(lambda c: c.b, a)", "get()", "a.b = v"),
    "weak reference": ("a = Plain(); b = weakref.ref(a)", "b().beta", "a.beta = v"),
    "weak proxy": ("a = Plain(); b = weakref.proxy(a)", "b.beta", "a.beta = v"),
    "class attribute": ("class A: b = 0\na = A()", "a.b", "A.b = v"),
    "class": ("class A: b = 0", "A().b", "A.b = v"),
    "property": ("class A:\n _b = 0\n b = property(lambda self: self._b)\na = A()", "a.b", "a._b = v"),
    "class method": ("class A:\n b = 0\n get = classmethod(lambda cls: cls.b)\na = A()", "a.get()", "A.b = v"),
    "operator": ("class A:\n b = 0\n def __neg__(self): return self.b\na = A()", "(-a)", "a.b = v"),
    "super": (
        "class A:\n b = 0\n def get(self): return self.b\nclass B(A):\n def get(self): return super().get()\na = B()",
        "a.get()",
        "a.b = v",
    ),
    "attribute dict": ("class A(dict): __getattr__ = dict.get\na = A(b=NS(c=0))", "a.b.c", "a['b'].c = v"),
    "under no_grad": ("n = 0; helper = lg.no_grad()(lambda: n)", "helper()", "n = v"),
    "under jit": ("n = 0; helper = lg.jit(lambda: n)", "helper()", "n = v"),
    "python module": ("a = types.ModuleType('settings'); a.b = 0", "a.b", "a.b = v"),
    "array": ("a = np.zeros(3)", "a.sum()", "a[1] = v"),
    "large array": ("a = np.zeros(200_000)", "a.mean()", "a[:] = v"),
    "element of a large array": ("a = np.zeros(200_000)", "a.sum()", "a[1] = v"),
    "large array with gaps": ("a = np.zeros((200_000, 2))[:, 0]", "a.sum()", "a[1] = v"),
    "large read-only view": ("b = np.zeros(200_000); a = np.broadcast_to(b, (2, 200_000))", "a[0].sum()", "b[1] = v"),
    "tensor": ("a = [lg.zeros(())]", "a[0]", "a[0] = lg.tensor(v)"),
    "tensor's data": ("a = lg.zeros(0)", "len(a)", "a.data = lg.zeros(v)"),
    "tensor's attribute": ("a = lg.zeros(()); a.b = 0", "a.b", "a.b = v"),
    "layer's setting": ("a = nn.Sequential(nn.LeakyReLU(0))", "-a(-x)", "a[0].negative_slope = v"),
    "layer's dict": ("a = nn.Sequential(nn.LeakyReLU(0))", "-a(-x)", "vars(a[0])['negative_slope'] = v"),
    "subclass's setting": ("class A(nn.LeakyReLU): pass\na = A(0)", "-a(-x)", "a.negative_slope = v"),
    "replaced layer": ("a = nn.Sequential(nn.LeakyReLU(0))", "-a(-x)", "a._modules['0'] = nn.LeakyReLU(v)"),
    "copied layer": ("a = copy.deepcopy(nn.Sequential(nn.LeakyReLU(0)))", "-a(-x)", "a[0].negative_slope = v"),
    "unpickled layer": ("a = pickle.loads(pickle.dumps(nn.LeakyReLU(0), 1))", "-a(-x)", "a.negative_slope = v"),
    "patched forward": ("a = nn.Identity(); a.forward = lambda x: 0", "a(x)", "a.forward = eval(f'lambda x: {v}')"),
    "layer's hook": ("n = 0; a = nn.Identity(); a.register_forward_hook(lambda *_: n)", "a(x)", "n = v"),
    "swapped for a while": (
        "a, b = [NS(c=1)], NS(c=0)\ndef get():\n a.append(b); c = a[-1].c; a.pop()\n return c",
        "get()",
        "b.c = v",
    ),
    "loop in a statement": ("a = [{'k': 0}]\ndef get():\n for each in a: return each['k']", "get()", "a[0]['k'] = v"),
    "loop that passes on": ("a = [[0]]\ndef get():\n for each in a: return sum(each)", "get()", "a[0][0] = v"),
    "comprehensions": ("a = [{'k': [0]}]", "sum([j for e in a for j in e['k']])", "a[0]['k'][0] = v"),
    "items passed on": ("a = [{'k': 0}]", "[e for e in a][0]['k']", "a[0]['k'] = v"),
    "items unpacked": ("a = [(0, {'k': 0})]", "sum(e['k'] for _, e in a)", "a[0][1]['k'] = v"),
    "len of a call": ("a = NS(b=[]); get = lambda c: c.b", "len(get(a))", "a.b[:] = [0] * v"),
    "table": ("a = dict.fromkeys(range(99), 0)", "sum(a.values())", "a[50] = v"),
    "order": ("a = collections.OrderedDict.fromkeys([0, 2, 3])", "list(a)[0]", "a.move_to_end(v, last=False)"),
    "view of a dict": ("a = {'k': 0}; b = types.MappingProxyType(a)", "b['k']", "a['k'] = v"),
    "cached settings": ("get = functools.lru_cache(lambda: NS(b=0))", "get().b", "get().b = v"),
    "cleared cache": ("get = functools.cache(lambda: {'k': 0})", "get()['k']", "get.cache_clear(); get()['k'] = v"),
    "context variable": ("a = contextvars.ContextVar('a', default=0)", "a.get()", "a.set(v)"),
    "thread's own": ("a = threading.local()", "getattr(a, 'b', 0)", "a.b = v"),
    "dispatch": ("n = 0; get = functools.singledispatch(abs); get.register(int, lambda _: n)", "get(1)", "n = v"),
    "vectorized": ("n = 0; get = np.vectorize(lambda _: n)", "int(get(1))", "n = v"),
    "attrgetter inside": ("a = NS(b=0)", "operator.attrgetter('b')(a)", "a.b = v"),
    "method of an enum": ("n = 0\nclass A(enum.IntEnum):\n B = 1\n def get(self): return n", "A.B.get()", "n = v"),
    "overridden later": ("class A: b = 0\nclass B(A): pass\na = B()", "a.b", "B.b = v"),
    "new class attribute": ("class A: pass\na = A()", "getattr(a, 'b', 0)", "A.b = v"),
    "metaclass": ("class M(type): b = property(lambda c: c.c)\nclass A(metaclass=M): c = 0", "A.b", "A.c = v"),
    "tensor's new attribute": ("a = lg.zeros(())", "getattr(a, 'b', 0)", "a.b = v"),
    "data loader": ("a = []; b = lg.utils.data.DataLoader(a)", "len(b)", "a[:] = [0] * v"),
    "schedule": (
        "a = lg.optim.lr_scheduler.StepLR(lg.optim.SGD([lg.ones(1)], 0), 9)",
        "a.get_last_lr()[0]",
        "a.optimizer.param_groups[0]['lr'] = v; a.step()",
    ),
    "custom function": (
        "n = 0\nclass A(lg.autograd.Function):\n forward = staticmethod(lambda ctx, x: x * n)",
        "A.apply(x)",
        "n = v",
    ),
}


@pytest.mark.parametrize(("set_up", "value", "change"), ROUTES.values(), ids=ROUTES)
def test_a_change_is_seen_and_no_change_is_replayed(set_up, value, change):
    modules = collections, contextvars, copy, enum, functools, operator, pickle, threading, types, weakref
    names = {each.__name__: each for each in modules}
    names |= {"NS": types.SimpleNamespace, "Plain": Plain, "lg": lg, "nn": nn, "np": np}
    exec(f"{set_up}\ndef function(x): return x * {value}", names)
    function = Counted(names["function"])
    jitted = lg.jit(function)
    assert [jitted(lg.ones(())).item() for _ in range(3)] == [0, 0, 0]
    for names["v"] in (2, 3, 2):
        exec(change, names)
        assert jitted(lg.ones(())).item() == names["v"]
        calls = function.calls
        assert jitted(lg.ones(())).item() == names["v"]
        assert function.calls == calls


def test_equal_numbers_of_another_type_or_sign_differ():
    function, results = lg.jit(lambda x: x * n), []
    for n in (1, 1.0, True, 0.0, -0.0):  # noqa: B007
        results.append(repr(function(lg.tensor(True)).item()))
    assert results == ["1", "1.0", "True", "0.0", "-0.0"]


def test_a_module_that_is_imported_inside(monkeypatch):
    settings = types.ModuleType("users_settings")
    monkeypatch.setitem(sys.modules, "users_settings", settings)

    @lg.jit
    def scaled(x):
        from users_settings import scale

        return x * scale

    for settings.scale in (1, 2, 3):
        assert scaled(lg.ones(())).item() == settings.scale


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Imports a package whose files are given, as if pip had installed it."""
    folder = tmp_path / "site-packages"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    before = set(sys.modules)

    def imported(name, **files):
        (folder / name).mkdir()
        for file, source in files.items():
            (folder / name / f"{file}.py").write_text(source)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield imported
    for name in set(sys.modules) - before:
        if str(folder) in str(vars(sys.modules[name]).get("__file__")):
            del sys.modules[name]


def test_an_installed_model_and_what_it_first_imports_inside(install):
    source = "import lazygrad\ndef scaled(x):\n from .settings import scale\n return x * scale"
    scaled = lg.jit(install("a_model", __init__=source, settings="scale = 1").scaled)
    assert [scaled(lg.ones(())).item() for _ in range(2)] == [1, 1]
    sys.modules["a_model.settings"].scale = 2
    assert scaled(lg.ones(())).item() == 2


@pytest.mark.parametrize("file", ["counting.py", "counting/__init__.py"])
def test_a_package_that_was_installed_into_any_folder_is_not_read(tmp_path, monkeypatch, file):
    """As by `pip install --target`. The user's own file beside it still is."""
    sources = {
        file: "calls = 0\ndef count():\n global calls\n calls += 1",
        "counting-1.0.dist-info/RECORD": f"{file},,\ncounting-1.0.dist-info/RECORD,,\n",
        "own_settings.py": "scale = 1",
    }
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    counting, settings = map(importlib.import_module, ("counting", "own_settings"))
    try:
        scaled = lg.jit(lambda x: (counting.count(), x * settings.scale)[1])
        assert [scaled(lg.ones(())).item() for _ in range(3)] == [1, 1, 1]
        assert counting.calls == 1
        settings.scale = 2
        assert scaled(lg.ones(())).item() == 2
    finally:
        del sys.modules["counting"], sys.modules["own_settings"]


THIRD_PARTY = """
import itertools
serials = itertools.count()
class Config:
    __slots__ = ("_values",)
    def __init__(self, **values): self._values = values
    def __getattr__(self, name):
        next(serials)
        return self._values[name]
def decorated(function): return lambda: function()
"""


def test_a_third_partys_objects_are_guarded_but_its_code_is_not_read(install):
    package = install("a_library", __init__=THIRD_PARTY)
    config, package.shift, extra = package.Config(scale=1), 0, 0
    get_extra = package.decorated(lambda: extra)
    function = Counted(lambda x: x * config.scale + package.shift + get_extra())
    jitted, results = lg.jit(function), []
    for config._values["scale"], package.shift, extra in (1, 0, 0), (1, 0, 0), (2, 0, 0), (2, 1, 0), (2, 1, 1):  # noqa: B007
        results.append(jitted(lg.ones(())).item())
    assert results == [1, 1, 2, 3, 4] and function.calls == 4


def test_a_variable_of_the_environment(monkeypatch):
    function = lg.jit(lambda: lg.ones(()) * int(os.getenv("A_SCALE")))
    for scale in (1, 2):
        monkeypatch.setenv("A_SCALE", str(scale))
        assert function().item() == scale


def test_each_thread_is_asked_for_its_own_value():
    local, results = threading.local(), []
    function = lg.jit(lambda: lg.ones(()) * local.scale)

    def run(scale):
        local.scale = scale
        results.append(function().item())

    run(1)
    thread = threading.Thread(target=run, args=(2,))
    thread.start()
    thread.join()
    assert results == [1, 2]


def test_equal_arguments_that_differ():
    @dataclasses.dataclass(frozen=True)
    class Named:
        name: str
        scale: float = dataclasses.field(compare=False)

    function = Counted(lambda named: lg.ones(()) * named.scale)
    jitted = lg.jit(function)
    assert [jitted(Named("a", scale)).item() for scale in (1, 1, 2)] == [1, 1, 2] and function.calls == 2


def test_an_object_on_a_dict_that_is_passed():
    batch, scaled = Batch(x=lg.ones(())), lg.jit(lambda batch: batch["x"] * batch.settings.beta)
    batch.settings = Settings()
    assert [scaled(batch).item() for batch.settings.beta in (1, 2)] == [1, 2]


def test_a_rate_that_is_read_after_the_schedules_step():
    def scenario(wrap):
        optimizer = lg.optim.SGD([lg.ones(1)], 1.0)
        schedule = lg.optim.lr_scheduler.StepLR(optimizer, 3)
        step = wrap(lambda: schedule.step() or lg.ones(()) * optimizer.param_groups[0]["lr"])
        return [step() for _ in range(4)]

    same_with_and_without_jit(scenario)


def test_two_rates_in_one_call():
    w = lg.zeros((), requires_grad=True)
    optimizer = lg.optim.SGD([w], lr=1)

    @lg.jit
    def step():
        for optimizer.param_groups[0]["lr"] in (10, 1):
            optimizer.zero_grad()
            (-w).backward()
            optimizer.step()

    for _ in range(3):
        step()
    assert w.item() == 33


def test_the_class_and_the_attributes_of_a_tensor_argument():
    function = lg.jit(lambda x: x * getattr(x, "settings", Plain).beta + isinstance(x, nn.Parameter))
    x = lg.ones(())
    assert [function(each).item() for each in (x, nn.Parameter(x, requires_grad=False))] == [0, 1]
    x.settings = Settings()
    assert [function(x).item() for x.settings.beta in (2, 3)] == [2, 3]


@pytest.mark.parametrize("make", [set, Plain, Settings, lambda: iter([1])])
def test_a_new_object_that_is_returned_is_not_shared(make):
    function = lg.jit(lambda x: (x * 2, make()))
    assert function(lg.ones(()))[1] is not function(lg.ones(()))[1]


def test_a_grad_mode_that_is_left_changed():
    function = lg.jit(lambda x: lg.set_grad_enabled(False) and x * 2)
    for _ in range(2):
        with lg.enable_grad():
            function(lg.ones(()))
            assert not lg.is_grad_enabled()


@pytest.mark.parametrize("draw", ["random.random()", "np.random.rand()", "generator.random()", "next(numbers)"])
def test_host_randomness_and_iterators_go_on(draw):
    def scenario(wrap):
        random.seed(0)
        np.random.seed(0)
        names = {"random": random, "np": np, "generator": np.random.default_rng(0), "numbers": iter(range(9))}
        function = wrap(eval(f"lambda x: x * {draw}", names))
        return [function(lg.ones(())) for _ in range(4)]

    same_with_and_without_jit(scenario)


def test_a_list_that_a_hook_appends_to_gets_every_entry():
    layer, log = nn.Identity(), []
    layer.register_forward_hook(lambda module, inputs, output: log.append("called") or output * 2)
    jitted = lg.jit(layer)
    assert [jitted(lg.tensor(value)).item() for value in (1, 2, 3)] == [2, 4, 6] and len(log) == 3


def test_the_default_device_is_guarded(adapter):
    function = lg.jit(lambda: lg.ones(2))
    for name in ("numpy", "numpy", "wgpu"):
        lg.set_default_device(name)
        assert function().device == name


@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer, extra: optimizer.state.clear(),
        lambda optimizer, extra: optimizer.add_param_group({"params": [extra]}),
        lambda optimizer, extra: optimizer.param_groups[0]["params"].append(extra),
        lambda optimizer, extra: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
        lambda optimizer, extra: next(iter(optimizer.state.values())).update(exp_avg=lg.ones(2)),
    ],
)
def test_changes_to_an_optimizers_tensors_are_seen(change):
    def scenario(wrap):
        w, extra = lg.ones(2, requires_grad=True), lg.ones(2, requires_grad=True)
        optimizer = lg.optim.Adam([w], 0.1)

        @wrap
        def step():
            optimizer.zero_grad()
            (w * extra).square().sum().backward()
            optimizer.step()

        for i in range(8):
            if i == 4:
                kept = optimizer.state_dict()  # so that the old tensors' memory lives on
                change(optimizer, extra)
            step()
        return [w, extra, len(kept)]

    same_with_and_without_jit(scenario)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.Dropout())

    def forward(self, x):
        return self.layers(x)


class Trainer:
    def __init__(self):
        self.model = Net()
        self.model.seen = 0
        self.optimizer = lg.optim.AdamW(self.model.parameters())
        self.schedule = lg.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.settings, self.step, self.state, self.log = Settings(), 0, {"scale": 2.0, "epoch": 0}, []

    def train(self, x):
        print("ran")
        self.optimizer.zero_grad()
        loss = self.model(x).sum() * self.state["scale"] + self.settings.beta + getattr(self.model, "offset", 0)
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        return loss


def test_what_the_function_does_not_use_may_change(capsys):
    trainer = Trainer()
    train, x = lg.jit(trainer.train), lg.ones(2)
    for i in range(8):
        trainer.log.append(train(x))
        trainer.step = trainer.model.seen = trainer.settings.unused = trainer.state["epoch"] = i
        trainer.state["scale"] = 1.0 + 1.0
        trainer.model.eval()
        trainer.model.train()
        trainer.model.requires_grad_(False).requires_grad_(True)
        lg.ones(3).unsqueeze_(0)
        trainer.model.layers[0].weight.detach().unsqueeze_(0)
        nn.Linear(1, 1).half().weight = None
    assert capsys.readouterr().out.count("ran") == 2  # the first makes the optimizer's state


def test_a_length_a_test_for_none_and_a_loop_guard_on_no_more():
    w, data, progress = lg.ones(2, requires_grad=True), [[0], [1]], {"step": 0}
    optimizer, seen = lg.optim.SGD([w], 0.1), Plain()
    schedule = lg.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    @Counted
    def step():
        seen.shape = w.shape
        if progress is not None:
            (w.sum() / len(data)).backward()
        for group in optimizer.param_groups:
            nn.utils.clip_grad_norm_(group["params"], 1.0)
        nn.utils.clip_grad_value_([each for group in optimizer.param_groups for each in group["params"]], 1.0)
        optimizer.step()
        optimizer.zero_grad()

    jitted = lg.jit(step)
    for progress["step"] in range(6):
        data[0][0] += 1
        jitted()
        schedule.step()
    assert step.calls == 2  # the first sets `seen.shape`


def test_an_argument_is_not_kept_alive():
    settings, model = Settings(lg.ones(2)), nn.Linear(2, 2)
    jitted = lg.jit(lambda model, settings: model(settings.beta).detach())
    jitted(model, settings)
    tensors = weakref.ref(settings.beta), weakref.ref(model.weight)
    del settings, model
    gc.collect()
    assert [tensor() for tensor in tensors] == [None, None]


def test_each_mode_keeps_its_recording():
    model = nn.Dropout()
    function = Counted(model)
    jitted = lg.jit(function)
    for training in (True, False) * 3:
        model.train(training)
        assert (jitted(lg.ones(64)) == 1).all().item() != training
    assert function.calls == 2


def test_guards_keep_no_model_alive():
    holder = types.SimpleNamespace(model=nn.Sequential(nn.Linear(2, 2)))
    jitted, weight = lg.jit(lambda x: holder.model(x).detach()), weakref.ref(holder.model[0].weight)
    jitted(lg.ones(2))
    holder.model = None
    gc.collect()
    assert weight() is None


def warning_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for i in range(12):
            call(i)
    (warning,) = caught
    assert warning.filename == __file__
    return str(warning.message)


def test_the_warning_names_the_value_and_the_cure():
    settings, model = Settings(), nn.ModuleDict({"cache": Cache()})
    model.cache.k = lg.zeros(12)
    scaled, append, shifted = (
        lg.jit(lambda x, c: x * c.beta),
        lg.jit(lambda x: model.cache(x)),
        lg.jit(lambda x, n: x + n),
    )
    x = lg.ones(())
    assert "`c.beta = lazygrad.tensor(8)`" in warning_of(lambda i: setattr(settings, "beta", i) or scaled(x, settings))
    assert "each call changes `model.cache.pos`. Keep it in a tensor" in warning_of(lambda i: append(x))
    assert "since `n` keeps changing" in warning_of(lambda i: shifted(x, i))
    slope = lg.jit(lambda x: lg.autograd.grad(x.requires_grad_().sin(), x))
    assert "`x` is always another leaf" in warning_of(lambda i: slope(lg.ones((), requires_grad=True)))


def test_an_array_that_is_slow_to_compare_is_named():
    corpus = np.zeros(20 << 20, np.uint8)
    with pytest.warns(UserWarning, match="read all 20 MiB of .*corpus"):
        lg.jit(lambda x: x + int(corpus.max()))(lg.ones(2))


@pytest.mark.parametrize(
    "collect",
    [list, tuple, lambda rows: dict(enumerate(rows)), lambda rows: [(0, row) for row in rows], np.array],
    ids=["list", "tuple", "dict", "pairs", "array"],
)
def test_a_container_that_is_too_long_to_look_into_is_named(collect):
    rows, last = collect([{"scale": 2.0} for _ in range(5000)]), 4999
    with pytest.warns(UserWarning, match="inside the 5,000 entries of .*rows"):
        lg.jit(lambda x: x * len(str(rows[last])))(lg.ones(2))


def test_a_long_container_of_what_cannot_change_gets_no_warning():
    merges, last = {(str(i), "b"): (i, (0.5, None)) for i in range(5000)}, ("4999", "b")
    with warnings.catch_warnings(action="error"):
        assert lg.jit(lambda x: x * merges[last][0])(lg.ones(())).item() == 4999
