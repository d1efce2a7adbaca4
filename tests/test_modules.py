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
            self.idle = nnx.Variable(jrp.init(STEP, 1000))
            self.wide = nnx.Variable(jrp.init(STEP, 2000, num_envs=4, priority=jrp.Prioritized()))

    def add(agent, keep=None):
        old = agent.replay.get_value() if as_variable else agent.replay
        new = jrp.add(old, STEP)
        if keep is not None:
            new = jax.tree.map(lambda *both: jnp.where(keep, *both), new, old)
        if as_variable:
            agent.replay.set_value(new)
        else:
            agent.replay = new

    population = nnx.vmap(lambda _: Agent())(jnp.arange(3))
    assert all("4 environments" in str(x) for x in (Agent(), nnx.eval_shape(Agent), population))
    jrp.testing.assert_in_place(nnx.jit(add, donate_argnums=0), Agent())
    jrp.testing.assert_in_place(add, Agent(), donate_argnums=0)
    for step_function in (nnx.jit(add), add):
        with pytest.raises(AssertionError, match=r"(?s)obs.*no donation"):
            jrp.testing.assert_in_place(step_function, Agent())
    with pytest.raises(AssertionError, match="where over the buffer"):
        jrp.testing.assert_in_place(add, Agent(), True, donate_argnums=0)


# In JAX 0.4.25, `jax.clear_caches` aborts if it frees a function that Equinox has compiled, so this
# one cannot be local to its test.
def train(agent):
    import equinox as eqx

    agent = eqx.tree_at(lambda x: x.replay, agent, jrp.add(agent.replay, STEP))
    return agent, jax.vmap(agent.critic)(jrp.sample(agent.replay, KEY, 4).obs)


def test_an_equinox_module_trains_in_place():
    eqx = pytest.importorskip("equinox")

    class Agent(eqx.Module):
        critic: eqx.nn.MLP
        replay: jrp.Buffer

    agent = Agent(eqx.nn.MLP(3, 1, 8, 1, key=KEY), jrp.init(STEP, 1000))
    assert "Buffer" in str(agent)
    with pytest.raises(AssertionError, match=r"(?s)obs.*no donation"):
        jrp.testing.assert_in_place(eqx.filter_jit(train), agent)
    jrp.testing.assert_in_place(in_place := eqx.filter_jit(train, donate="all"), agent)
    assert jrp.size(in_place(in_place(agent)[0])[0].replay) == 2
