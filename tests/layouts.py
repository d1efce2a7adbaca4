"""Lets a test use the GPU's or TPU's array layouts and code paths on any device."""

import contextlib

import jax
import pytest

from jaxreplay.storage import packing

# The TPU layout stores an item flat, padded or grouped, depending on its size. The tests' small
# items would always be flat, so these patched limits force the other two forms.
_LIMITS = {"tpu, padded": {"_MOST_PADDING": 128}, "tpu, grouped": {"INT32_MAX": 0}}
LAYOUTS = ("cpu", "gpu", "tpu", *_LIMITS)


@contextlib.contextmanager
def laid_out_for(name):
    """Makes `init` and `load` use the layout `name`. A buffer keeps it after the block ends."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: name[:3])
        for limit, value in _LIMITS.get(name, {}).items():
            patch.setattr(packing, limit, value)
        yield


@contextlib.contextmanager
def accelerator_code():
    """Makes `lax.platform_dependent` take the branch for a GPU or TPU, even on a CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
        jax.clear_caches()
        yield
    jax.clear_caches()
