"""Users' checkpoints contain the layout fingerprint, so these strings must never change."""

import jax.numpy as jnp
import pytest

import jaxreplay as jrp
from tests.layouts import laid_out_for

STEP = jrp.Transition(jnp.zeros(3), 0, 0.0, False, False, jnp.zeros(3), {"a": 0.0})
# With frame stacks, 16 was the default `min_episode_length` of the earlier releases.
STACKED = {"frame_stack": jrp.FrameStack(3, axis=-1, concatenate=True), "min_episode_length": 16}
RICH = STACKED | {
    "priority": jrp.Prioritized(),
    "starts": jrp.Starts(3),
    "frame_stack": jrp.FrameStack(2),
}
EPISODES = {"starts": jrp.Starts(episodes=True), "differentiable": True}


@pytest.mark.parametrize(
    ("make", "released"),
    [
        (lambda: jrp.init(STEP, 4096, num_envs=4), "v1_envs4_room1024_d7bfa25f"),
        (lambda: jrp.init(STEP, 4096, num_envs=4, **RICH), "v1_envs4_room1024_b972dcc6_tree8"),
        (lambda: jrp.init(STEP.replace(discount=1.0), 8, **EPISODES), "v1_envs1_room8_86cfe442"),
        (lambda: jrp.init(STEP, 8, **STACKED), "v1_envs1_room8_af782239"),
        (lambda: jrp.init_ring(0.0, 64, num_envs=2), "v1_envs2_room32_c73199e0"),
        (
            lambda: jrp.init_ring(0.0, 64, starts=jrp.Starts(2, period=2)),
            "v1_envs1_room64_081d2b26",
        ),
    ],
)
def test_fingerprint_matches_earlier_releases(make, released):
    with laid_out_for("cpu"):
        assert [*make()._layout] == [released]
