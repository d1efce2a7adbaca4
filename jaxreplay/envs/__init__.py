"""Adapters that turn an environment's steps into transitions, whatever way it resets."""

from jaxreplay.envs.ale import AleAdapter
from jaxreplay.envs.brax import BraxAdapter
from jaxreplay.envs.gymnasium import GymnasiumAdapter
from jaxreplay.envs.gymnax import GymnaxAdapter
from jaxreplay.envs.pure import JaxAdapter
from jaxreplay.envs.step import Step

__all__ = ["AleAdapter", "BraxAdapter", "GymnasiumAdapter", "GymnaxAdapter", "JaxAdapter", "Step"]
