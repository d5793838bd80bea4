"""torch may give a tensor other memory at any time. Generated code must never read the old."""

import copy
import pickle
import sys

import pytest
import torch
import torch.multiprocessing
from torch import nn

import fxquant
from fxquant.backends.cpu.resources import Resources
from fxquant.program import ownership
from tests.support.processes import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses glibc's settings and forks")

UNMAP_WHEN_FREED = {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_PERTURB_": "165"}
MOVES = """
        import copy, functools, torch.multiprocessing
        from multiprocessing.reduction import ForkingPickler
        from unittest import mock
        from fxquant.backends.cpu import moments, segment

        def share_in_two_ways(tensor):
            for strategy in ("file_system", "file_descriptor"):
                torch.multiprocessing.set_sharing_strategy(strategy)
                tensor.share_memory_()

        def grow(tensor):
            if (storage := tensor.untyped_storage()).resizable() and not storage.is_shared():
                storage.resize_(2 * storage.nbytes())

        MOVES = [
            ForkingPickler.dumps,
            share_in_two_ways,
            grow,
            lambda tensor: setattr(tensor, "data", tensor.clone()),
            lambda tensor: tensor.set_(tensor.clone()),
        ]

        def in_flight(action, module=segment):
            '''Acts as another thread could: when a call has taken its addresses, and is about to use them.'''
            original = module.roots_of
            return mock.patch.object(module, "roots_of", lambda *parts: (original(*parts), action())[0])
"""


def test_a_table_may_move_between_calls_and_during_one():
    run_python(
        MOVES
        + """
        from torch.utils.flop_counter import FlopCounterMode
        model, ids = nn.Sequential(nn.Embedding(9000, 64), nn.Linear(64, 4)).eval(), torch.randint(9000, (8, 16))
        original = fxquant.quantize(model, [ids], mode="weight_only", progress=False)
        assert_matches(model, original, (ids,))
        expected = original(ids)

        def through_the_op(quantized):
            with FlopCounterMode(display=False):
                return quantized(ids)

        def move_all(move, quantized):
            for buffer in quantized.buffers():
                move(buffer)

        def replace(tensor):
            tensor.data = tensor.clone()

        for call in (lambda quantized: quantized(ids), through_the_op):
            for start in (len, replace, torch.Tensor.share_memory_):  # in our memory, torch's, and shared
                for move in MOVES:
                    quantized = copy.deepcopy(original)
                    move_all(start, quantized)
                    with in_flight(functools.partial(move_all, move, quantized)):
                        assert torch.equal(call(quantized), expected)
                    assert torch.equal(call(quantized), expected)
                    move_all(move, quantized)
                    assert torch.equal(call(quantized), expected)
        """,
        **UNMAP_WHEN_FREED,
    )


def test_constants_may_move_while_the_first_call_packs_them():
    run_python(
        MOVES
        + """
        from fxquant.backends.cpu.layers import problem
        x = image(64)
        original = converted_on(nn.Sequential(conv(64, 64)).eval(), (x,), backend="native")
        quantized, read = copy.deepcopy(original), problem.filters_of

        def read_then_move(step, weights):
            address = weights.data_ptr()
            quantized.share_memory()
            assert weights.data_ptr() == address, "a torch op that was reading them would have crashed"
            return read(step, weights)

        expected = original(x)
        with mock.patch.object(problem, "filters_of", side_effect=read_then_move) as packing:
            assert torch.equal(quantized(x), expected) and packing.called
        """,
        **UNMAP_WHEN_FREED,
    )


def test_an_input_may_move_during_a_call_or_a_calibration():
    run_python(
        MOVES
        + """
        from fxquant.backends.moments import channel_moments
        x = image(8, 64, 64)
        quantized = converted_on(nn.Sequential(conv(8, 8), conv(8, 8)).eval(), (x,), backend="native")
        expected = quantized(x)
        for move in MOVES:
            moving = x.clone()
            with in_flight(functools.partial(move, moving)):
                assert torch.equal(quantized(moving), expected)
            moving = x.flatten(2).clone()
            with in_flight(functools.partial(move, moving), moments):
                low, high = map(torch.from_numpy, channel_moments(moving)[:2])
            assert torch.equal(low.amin(0), x.amin((0, 2, 3))) and torch.equal(high.amax(0), x.amax((0, 2, 3)))
        """,
        **UNMAP_WHEN_FREED,
    )


def test_a_warm_model_goes_to_workers_while_a_thread_serves_it():
    run_python(
        """
        import operator, threading, torch.multiprocessing
        from torch.utils.data import DataLoader
        model, ids = nn.Sequential(nn.Embedding(9000, 64), nn.Linear(64, 4)).eval(), torch.randint(9000, (64, 64))
        quantized = fxquant.quantize(model, [ids], mode="weight_only", progress=False)
        expected, stop, agreed = quantized(ids), threading.Event(), []

        def serve(ids):
            while not (stop.is_set() and agreed):
                agreed.append(torch.equal(quantized(ids), expected))

        with torch.multiprocessing.get_context("fork").Pool(1) as pool:
            server = threading.Thread(target=serve, args=(ids.clone(),))
            server.start()
            try:
                assert torch.equal(pool.apply(operator.call, (quantized, ids)), expected)
                loader = DataLoader([ids], None, num_workers=1, collate_fn=quantized, timeout=200)
                assert torch.equal(*loader, expected)
            finally:
                stop.set()
                server.join()
        assert all(agreed)
        """,
        OMP_NUM_THREADS="1",
        **UNMAP_WHEN_FREED,
    )


@pytest.mark.parametrize(
    "copied", [lambda model: model, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_table_is_not_held_twice(copied, monkeypatch):
    ids, addresses, borrow = torch.randint(900, (2, 5)), [], Resources.borrow
    model = nn.Sequential(nn.Embedding(900, 64), nn.Linear(64, 4)).eval()
    quantized = copied(fxquant.quantize(model, [ids], mode="weight_only", progress=False))
    monkeypatch.setattr(Resources, "borrow", lambda *args: addresses.append(borrow(*args)) or addresses[-1])
    quantized(ids)
    assert addresses
    assert {address.offset for address in addresses} <= {buffer.data_ptr() for buffer in quantized.buffers()}


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_a_shared_table_is_mapped_and_not_copied(strategy, monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "get_sharing_strategy", lambda: strategy)
    table = torch.zeros(100).share_memory_()[10:]
    read = ownership.immovable(table)
    table[0] = 7
    assert read.data_ptr() != table.data_ptr()
    assert torch.equal(read, table)
