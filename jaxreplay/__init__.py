"""Functional experience replay for JAX, exact at every episode boundary."""

from jaxreplay.buffer import can_sample, clear, init, size, stats
from jaxreplay.frame_stack import FrameStack
from jaxreplay.records import Batch, Draw, Index, Stats, Transition
from jaxreplay.returns.gae import compute_gae
from jaxreplay.returns.nstep import nstep_return
from jaxreplay.sampling.draw import draw
from jaxreplay.storage.state import Buffer
from jaxreplay.views.transitions import sample, transitions
from jaxreplay.writes import add, extend

__all__ = [
    "Batch",
    "Buffer",
    "Draw",
    "FrameStack",
    "Index",
    "Stats",
    "Transition",
    "add",
    "can_sample",
    "clear",
    "compute_gae",
    "draw",
    "extend",
    "init",
    "nstep_return",
    "sample",
    "size",
    "stats",
    "transitions",
]
