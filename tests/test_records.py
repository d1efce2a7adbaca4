"""Tests of selecting rows from an `Index`, and of `Transition` as a pytree."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxreplay as jrp
from tests import own_checkpoints
from tests.helpers import KEY, counting_ring, step

ITEMS = np.arange(1, 7).reshape(2, 3)


@pytest.fixture(scope="module")
def ring():
    return counting_ring(6, first=1)


@pytest.fixture(scope="module")
def index(ring):
    return jax.tree.map(lambda leaf: leaf.reshape(2, 3), jrp.peek(ring).index)


@pytest.mark.parametrize(
    "rows",
    [-1, np.s_[..., 1], np.s_[None, :, ::-2], [1, 0], [], ITEMS > 2, np.s_[ITEMS % 2, 0]],
    ids=range(7),
)
def test_brackets_pick_rows_as_numpy_does(ring, index, rows):
    for each in (index, jax.device_get(index)):
        np.testing.assert_array_equal(jrp.items(ring, each[rows]).data, ITEMS[rows])


def test_a_row_out_of_range_is_invalid(ring, index):
    picked = jax.jit(lambda rows: index[0, rows])(jnp.array([2, 3, -4]))
    assert jrp.items(ring, picked).valid.tolist() == [True, False, False]
    with pytest.raises(TypeError, match="not iterable"):
        list(index)


def test_where_takes_rows_from_another_index_or_invalidates_them(ring, index):
    keep, drawn = ITEMS % 2, jrp.draw(ring, KEY, (2, 3))
    others = [(index[::-1], ITEMS[::-1]), (drawn, jrp.items(ring, drawn).data), (None, 0)]
    for other, shown in others:
        mixed = jax.jit(jrp.Index.where)(index, keep, other)
        np.testing.assert_array_equal(jrp.items(ring, mixed).data, np.where(keep, ITEMS, shown))
    with pytest.raises(ValueError, match=r"condition has shape \(3,\)"):
        index.where(keep[0])
    with pytest.raises(ValueError, match=r"other has shape \(3,\)"):
        index.where(keep, index[0])
    with pytest.raises(TypeError, match="other must be an Index"):
        index.where(keep, -1)


class TransitionOfRelease01(struct.PyTreeNode):
    """A transition with the fields of release 0.1, which had no `discount`."""

    obs: object
    action: object
    reward: object
    terminated: object
    truncated: object
    next_obs: object
    extras: object = None


def test_checkpoints_with_transitions_from_release_0_1_restore_directly(tmp_path):
    def state(kind, value):
        last = kind(*[np.full(2, value, np.int32)] * 6)
        return {"last": last, "ring": jrp.add(jrp.init_ring(last, 4), last)}

    saved, like = state(TransitionOfRelease01, 7), state(jrp.Transition, 0)
    own_checkpoints.save(tmp_path / "state", saved)
    for restored in (
        own_checkpoints.restore(tmp_path / "state", like),
        flax.serialization.from_bytes(like, flax.serialization.to_bytes(saved)),
    ):
        assert restored["last"].obs.tolist() == [7, 7]
        assert jrp.peek(restored["ring"]).data.next_obs[0].tolist() == [7, 7]


def test_flax_restores_a_discount_and_raises_if_the_target_has_none():
    data = flax.serialization.to_bytes(step(0, 1, discount=0.5))
    assert flax.serialization.from_bytes(step(0, 0, discount=1), data) == step(0, 1, discount=0.5)
    with pytest.raises(ValueError, match=r"The saved Transition has .*'discount'"):
        flax.serialization.from_bytes(step(0, 0), data)


def test_a_discount_mapped_to_none_works_as_in_axes():
    steps = step(jnp.arange(3), 1, discount=0.5)
    axes = jax.tree.map(lambda leaf: 0 if jnp.ndim(leaf) else None, steps)
    assert jax.vmap(lambda x: x.discount * x.next_obs, (axes,))(steps).tolist() == [0.5] * 3


def test_a_subclass_is_a_flax_dataclass():
    @struct.dataclass
    class Named(jrp.Transition):
        cost: float = 0.0
        name: str = struct.field(pytree_node=False, default="")

    given = Named(0, 0, 1.0, False, False, 1, cost=2.0, name="walk").replace(discount=0.5)
    doubled = jax.tree.map(lambda leaf: 2 * leaf, given)
    assert (doubled.cost, doubled.discount, doubled.name) == (4, 1, "walk")
    with pytest.raises(AttributeError):
        given.cost = 3


def test_a_subclass_field_that_a_buffer_would_lose_raises():
    class Costly(jrp.Transition):
        cost: float | None = None

    plain = Costly(0, 0, 1.0, False, False, 1)
    buffer = jrp.add(jrp.init(plain, 4), plain)
    for write in lambda x: jrp.init(x, 4), lambda x: jrp.add(buffer, x):
        with pytest.raises(TypeError, match=r"\.cost is not a field of Transition.*extras"):
            write(plain.replace(cost=2.0))
