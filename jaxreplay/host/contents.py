"""The data of a `Replay`: a buffer of handles, and the observations that the handles refer to.

A handle is the number of an observation's row in a NumPy array, as `observations.py` explains.
"""

from __future__ import annotations

import contextlib
import copy
import os
import weakref
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.checks import arrays, scalars
from jaxreplay.checks.records import describe_example
from jaxreplay.host.observations import Observations, stack_of_handles
from jaxreplay.host.steps import Steps
from jaxreplay.host.transfers import check_not_traced
from jaxreplay.operations import adding
from jaxreplay.operations.making import default_min_episode_length, init
from jaxreplay.options import FrameStack
from jaxreplay.options.frame_stack import stacked_leaves
from jaxreplay.records import Transition
from jaxreplay.storage import Buffer, Metadata

# `extend` writes steps in blocks of one length, so that it is compiled once. A block has at most
# this many steps of each environment, and this many bytes apart from its observations.
_BLOCK_STEPS, _BLOCK_BYTES = 128, 2**18


class Contents:
    """Keeps a buffer of handles and its observations in step. The arguments are those of `Replay`.

    The caller must hold the `Replay`'s lock around every method.

    Attributes:
        spec: The shapes and dtypes of the user's transitions.
        block_length: The most steps of each environment that may be written as one block.
    """

    def __init__(
        self,
        example: Transition,
        capacity: int,
        directory: str | os.PathLike[str] | None,
        frame_stack: FrameStack | None,
        min_episode_length: int | None,
        **options: Any,
    ) -> None:
        spec = describe_example(example)
        if any(scalars.is_key(leaf.dtype) for leaf in jax.tree.leaves(spec.obs)):
            raise TypeError("example.obs contains a PRNG key. Store its jax.random.key_data.")
        if frame_stack is not None:
            scalars.instance("frame_stack", frame_stack, FrameStack, "FrameStack(4)")
            stacked_leaves(frame_stack, spec.obs)  # raises if the stack does not fit the frames
        if min_episode_length is None:
            min_episode_length = default_min_episode_length(
                spec.obs, capacity, options["num_envs"], frame_stack
            )
        handle = jax.tree.map(lambda _: np.int32(0), spec.obs)
        self.buffer = init(
            spec.replace(obs=handle, next_obs=handle),
            capacity,
            frame_stack=stack_of_handles(frame_stack),
            min_episode_length=min_episode_length,
            device=jax.local_devices(backend="cpu")[0],
            **options,
        )
        self.spec, self.frame_stack = spec, frame_stack

        envs, metadata = self.buffer.num_envs or 1, Metadata(self.buffer)
        step_bytes, slots = envs * arrays.size_of(metadata.spec), metadata.observation_slots
        # A step takes up to two rows of observations, and a block must not use any row twice.
        self.block_length = max(min(_BLOCK_STEPS, _BLOCK_BYTES // step_bytes, slots // 2), 1)
        self.directory = None if directory is None else Path(directory).expanduser().resolve()
        with contextlib.ExitStack() as cleanup:
            self.observations = Observations(
                spec.obs, envs, slots, frame_stack, self.directory, cleanup
            )
            self._delete_files = weakref.finalize(self, cleanup.pop_all().close)

    def write(self, steps: Steps, block_length: int) -> None:
        """Adds `steps`, in blocks of `block_length` steps for each environment."""
        for block in steps.blocks(block_length):
            new = block.observations()
            handles = self.observations.choose_handles(new)
            padded = block.for_buffer(handles, block_length, self.buffer.num_envs)
            self.set_buffer(adding.extend_with_cuts(self.buffer, *padded))
            self.observations.wait_for_readers(handles)
            self.observations.write(new, handles)

    def set_buffer(self, buffer: Buffer) -> None:
        check_not_traced(jax.tree.leaves(buffer)[0])
        self.buffer = buffer

    def snapshot(self) -> Contents:
        """Returns a copy that priority updates and `close` do not affect.

        The copy shares the observations, so no steps may be added while it is in use.
        """
        result = copy.copy(self)
        result.set_buffer(jax.tree.map(jnp.copy, self.buffer))
        return result

    def close(self) -> None:
        # A thread that is still copying a batch has its own reference to the observations.
        vars(self).pop("observations", None)
        self._delete_files()
