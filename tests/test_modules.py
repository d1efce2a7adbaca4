"""A buffer inside a Flax NNX or Equinox module. The code in docs/modules.md is a test too."""

import jax
import jax.numpy as jnp
import pytest

import jaxreplay as jrp
from tests.helpers import KEY, step
from tests.versions import needs_nnx

pytestmark = pytest.mark.extras  # NNX needs an older JAX than the newest, which the extras have.
STEP = step(jnp.zeros(3), jnp.zeros(3))


@needs_nnx
@pytest.mark.parametrize("as_variable", [True, False])
def test_an_nnx_module_prints_and_its_copies_are_found(as_variable):
    from flax import nnx

    class Agent(nnx.Module):
        def __init__(self):
            self.replay = (nnx.Variable if as_variable else nnx.data)(jrp.init(STEP, 1000))

    def add(agent):
        if as_variable:
            agent.replay.set_value(jrp.add(agent.replay.get_value(), STEP))
        else:
            agent.replay = jrp.add(agent.replay, STEP)

    assert all("1,000 transitions" in str(agent) for agent in (Agent(), nnx.eval_shape(Agent)))
    jrp.testing.assert_in_place(nnx.jit(add, donate_argnums=0), Agent())
    with pytest.raises(AssertionError, match=r"(?s)obs.*no donation"):
        jrp.testing.assert_in_place(nnx.jit(add), Agent())


def test_an_equinox_module_trains_in_place():
    eqx = pytest.importorskip("equinox")

    class Agent(eqx.Module):
        critic: eqx.nn.MLP
        replay: jrp.Buffer

    def train(agent):
        agent = eqx.tree_at(lambda x: x.replay, agent, jrp.add(agent.replay, STEP))
        return agent, jax.vmap(agent.critic)(jrp.sample(agent.replay, KEY, 4).obs)

    agent = Agent(eqx.nn.MLP(3, 1, 8, 1, key=KEY), jrp.init(STEP, 1000))
    assert "Buffer" in str(agent)
    with pytest.raises(AssertionError, match=r"(?s)obs.*no donation"):
        jrp.testing.assert_in_place(eqx.filter_jit(train), agent)
    jrp.testing.assert_in_place(in_place := eqx.filter_jit(train, donate="all"), agent)
    assert jrp.size(in_place(in_place(agent)[0])[0].replay) == 2
