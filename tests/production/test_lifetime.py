"""Models that are moved while they serve, and models that are dropped."""

import copy
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fxquant
from tests.support.checks import converted_on, prepared_on
from tests.support.nets import TinyResNet, image


def loaded(model, x, folder):
    fxquant.save(converted_on(model, (x,)), folder / "model.fxq")
    return fxquant.load(folder / "model.fxq")


MAKERS = {
    "prepared": lambda model, x, _: prepared_on(model, (x,)),
    "reference": lambda model, x, _: fxquant.convert_to_reference_fx(prepared_on(model, (x,))),
    "native": lambda model, x, _: converted_on(model, (x,), backend="native"),
    "portable": lambda model, x, _: converted_on(model, (x,), backend="portable"),
    "copied": lambda model, x, _: copy.deepcopy(converted_on(model, (x,))),
    "loaded": loaded,
}


@pytest.mark.parametrize("maker", MAKERS)
def test_a_dropped_model_is_freed_without_the_cycle_collector(maker, tmp_path):
    x = image(3)
    model = MAKERS[maker](TinyResNet(), x, tmp_path)
    gc.collect()
    gc.disable()
    try:
        with torch.no_grad():
            model(x)
        fxquant.summary(model)
        assert model.graph.owning_module is model
        parts = [weakref.ref(part) for part in (*model.modules(), *model.parameters(), *model.buffers())]
        del model
        assert [type(part()) for part in parts if part() is not None] == []
    finally:
        gc.enable()


@pytest.mark.parametrize("change", ["to", "float", "share_memory", "load_state_dict"])
def test_a_model_serves_while_it_is_moved_or_reloaded(change, backend):
    x, model = image(3), TinyResNet()
    first, second = (converted_on(model, (scale * x,), backend=backend) for scale in (1, 2))
    assert sum(name.startswith("region") for name, _ in first.named_children()) == 1
    answers, states, stop = (
        [first(x), second(x)],
        [second.state_dict(), first.state_dict()],
        threading.Event(),
    )

    def serve():
        while not stop.is_set():
            y = first(x)
            assert any(torch.equal(y, answer) for answer in answers)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(2) as pool:
        servers = [pool.submit(serve) for _ in range(2)]
        try:
            for turn in range(10):
                arguments = {"to": ("cpu",), "load_state_dict": (states[turn % 2],)}.get(change, ())
                getattr(first, change)(*arguments)
        finally:
            stop.set()
            sys.setswitchinterval(interval)
    for server in servers:
        server.result()
    assert torch.equal(first(x), answers[0])
