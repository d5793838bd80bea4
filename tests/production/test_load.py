"""One model shared by threads and processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.checks import converted_on
from tests.support.nets import TinyResNet, TinyUNet, image
from tests.support.processes import run_python


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("build", [TinyResNet, TinyUNet])
def test_eight_threads_with_mixed_sizes_get_the_single_threaded_results(build, two_threads):
    model, example = build(16), image(3)
    inputs = [image(3, 8 + 2 * (n % 7), 8 + 4 * (n % 5), batch=1 + n % 3) for n in range(35)] * 8
    expected = list(map(converted_on(model, (example,), backend="portable"), inputs[:35])) * 8
    shared = converted_on(model, (example,), backend="native")  # its first calls race too
    with ThreadPoolExecutor(8) as pool:
        assert all(map(torch.equal, pool.map(shared, inputs), expected))


def test_the_thread_count_may_change_between_calls(two_threads):
    x = image(3, 40, 40)
    model = converted_on(TinyUNet(16), (x,), backend="native")
    expected = model(x)
    for count in (1, 5, 2, 16, 3):
        torch.set_num_threads(count)
        assert torch.equal(model(x), expected)


def test_a_native_call_lets_other_python_threads_run():
    run_python("""
        import threading
        model = converted_on(nn.Sequential(*(conv(64, 64) for _ in range(12))).eval(), (image(64),), backend="native")
        x = image(64, 256, 256, batch=1)
        model(x)
        # With no switching, the other thread runs only while this one has given up the GIL.
        sys.setswitchinterval(1000)
        main, places, done = threading.get_ident(), set(), threading.Event()
        def watch():
            while not done.wait(0.001):
                places.add(sys._current_frames()[main].f_code.co_filename)
        thread = threading.Thread(target=watch)
        thread.start()
        model(x)
        done.set()
        thread.join()
        assert any(place.endswith("segment.py") for place in places), places
    """)


def test_forked_and_spawned_workers_work_before_and_after_the_first_call():
    run_python(
        """
        import multiprocessing, operator
        x = image(3, 32, 32)
        model = converted_on(TinyResNet(), (x,), backend="native")
        def in_fork():
            ours, theirs = multiprocessing.Pipe()
            def work():
                torch.set_num_threads(1)  # as float torch needs too, once its pool has run
                theirs.send(model(x).tolist())
            multiprocessing.get_context("fork").Process(target=work, daemon=True).start()
            assert ours.poll(200)
            return torch.tensor(ours.recv())
        before, expected, after = in_fork(), model(x), in_fork()
        assert torch.equal(before, expected) and torch.equal(after, expected)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert torch.equal(pool.apply(operator.call, (model, x)), expected)
        """,
        OMP_NUM_THREADS="2",
    )


def test_an_interrupt_anywhere_leaves_the_model_usable():
    run_python("""
        import copy, random, signal
        x = image(3, 24, 24)
        original = converted_on(TinyUNet(), (x,), backend="native")
        expected, dice, interrupts = original(x), random.Random(0), 0
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(60):
            model = copy.deepcopy(original)  # a copy packs and plans again, so first calls are hit too
            try:
                signal.setitimer(signal.ITIMER_REAL, dice.uniform(1e-5, 0.02))
                for _ in range(1000):
                    model(x)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
            assert torch.equal(model(x), expected)
        assert interrupts > 30
    """)
