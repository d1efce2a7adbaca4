"""`prefetch` yields a function's results in order, on a device, and always ends its thread."""

import importlib
import itertools
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxreplay as jrp
from jaxreplay.host.prefetch import prefetch
from tests.versions import enable_x64


def threads():
    return [each for each in threading.enumerate() if each.name == "jaxreplay-prefetch"]


def test_results_come_in_order_from_another_thread_until_the_function_stops():
    numbers, callers = iter(range(50)), set()

    def function():
        callers.add(threading.current_thread())
        return {"n": np.int32(next(numbers)), "nothing": None}

    with prefetch(function) as results:
        got = list(results)
        assert list(results) == []
    assert [int(each["n"]) for each in got] == list(range(50))
    assert isinstance(got[0]["n"], jax.Array)
    assert len(callers) == 1
    assert threading.current_thread() not in callers


@pytest.mark.parametrize("depth", [1, 3])
def test_exactly_depth_results_are_prepared_in_advance(depth):
    called = threading.Semaphore(0)
    with prefetch(lambda: called.release() or 0, depth=depth) as results:
        assert all(called.acquire(timeout=30) for _ in range(depth))
        next(results)
        assert called.acquire(timeout=30)
        assert not called.acquire(timeout=0.05)
    assert not called.acquire(blocking=False)
    assert not threads()


@pytest.mark.parametrize("error", [KeyError("lost"), SystemExit(3)])
def test_an_error_reaches_the_consumer_after_the_earlier_results(error):
    numbers = itertools.count()

    def function():
        if (number := next(numbers)) == 2:
            raise error
        return number

    with prefetch(function, depth=5) as results:
        assert [int(next(results)), int(next(results))] == [0, 1]
        with pytest.raises(type(error)) as raised:
            next(results)
    assert raised.value is error
    assert next(numbers) == 3


def test_an_error_in_the_block_ends_the_thread():
    with pytest.raises(KeyboardInterrupt), prefetch(lambda: 0) as results:
        raise KeyboardInterrupt
    assert not threads()
    with pytest.raises(RuntimeError, match="inside the `with` block"):
        next(results)


def test_a_call_that_never_returns_does_not_hang_the_program(monkeypatch):
    module = importlib.import_module("jaxreplay.host.prefetch")
    monkeypatch.setattr(module, "_SECONDS_TO_FINISH", 0.01)
    entered, released = threading.Event(), threading.Event()
    with prefetch(lambda: entered.set() or released.wait()):
        assert entered.wait(30)
    [thread] = threads()
    released.set()
    thread.join(30)
    assert not threads()


def test_results_go_to_the_device_or_sharding():
    last = jax.devices()[-1]
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("batch",)), PartitionSpec("batch"))
    rows = np.arange(2 * len(jax.devices()))
    with prefetch(lambda: rows, device=last) as results:
        assert next(results).devices() == {last}
    with jax.default_device(last), prefetch(lambda: rows) as results:
        assert next(results).devices() == {last}
    with prefetch(lambda: jax.device_put(rows, last)) as results:
        assert next(results).devices() == {jax.devices()[0]}
    with prefetch(lambda: rows, device=sharding) as results:
        result = next(results)
    assert (result.sharding, result.tolist()) == (sharding, rows.tolist())


@pytest.mark.parametrize("spec", [PartitionSpec("batch"), PartitionSpec(None, "batch")])
def test_each_device_gets_whole_sequences_and_their_weights(spec):
    replay, t = jrp.host.Replay(jrp.Transition(0, 0, 0.0, False, False, 0), 16), np.arange(16)
    replay.extend(jrp.Transition(t, t, t, t < 0, t < 0, t + 1))
    sharding = NamedSharding(Mesh(np.array(jax.devices("cpu")[:2]), ("batch",)), spec)
    sampled = replay.sample_sequences(8, 4)
    with prefetch(lambda: sampled, device=sharding) as batches:
        batch = next(batches)
    for number, own in enumerate([slice(4), slice(4, 8)]):
        part = jax.tree.map(lambda x, n=number: x.addressable_shards[n].data.tolist(), batch)
        assert part.obs == sampled.obs[:, own].tolist()
        assert part.weight == sampled.weight[own].tolist()


def test_an_integer_that_jax_would_change_raises():
    with (
        prefetch(lambda: {"id": np.array([2**40 + 5])}) as results,
        pytest.raises(ValueError, match=r"result\['id'\].*int32"),
    ):
        next(results)


def test_batches_of_a_pure_buffer_equal_direct_samples():
    t = jnp.arange(8)
    steps = jrp.Transition(t, t, 1.0 * np.arange(8), t == 3, t < 0, t + 1)
    buffer = jrp.extend(jrp.init(jrp.Transition(0, 0, 0.0, False, False, 0), 8), steps)
    keys = list(jax.random.split(jax.random.key(0), 3))
    remaining = iter(keys)
    with prefetch(lambda: jrp.sample(buffer, next(remaining), 4)) as batches:
        chex.assert_trees_all_equal(list(batches), [jrp.sample(buffer, key, 4) for key in keys])


def test_bad_arguments_raise_and_start_no_thread():
    with pytest.raises(TypeError, match=r"lambda: next\(iterator\)"):
        prefetch(iter([1]))
    with pytest.raises(ValueError, match="depth must be at least 1"):
        prefetch(int, depth=0)
    with pytest.raises(TypeError, match=r"device must be a jax\.Device"):
        prefetch(int, device="cpu")
    assert not threads()
    with prefetch(lambda: "text") as results, pytest.raises(TypeError, match="valid JAX type"):
        next(results)


def test_the_thread_keeps_the_callers_64_bit_mode():
    with enable_x64(True), prefetch(lambda: np.int64(2**40)) as results:
        assert next(results).item() == 2**40


def test_the_iterator_has_no_public_members():
    with prefetch(lambda: 0) as results:
        assert [name for name in dir(results) if not name.startswith("_")] == []
