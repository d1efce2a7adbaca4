"""Another platform's layouts and code, on the device that the tests have."""

import contextlib

import jax
import pytest

from jaxreplay.storage.layout import platforms

# A TPU's layout has three ways to keep an item, of which small test items would get only one.
_LIMITS = {"tpu, padded": {"_MOST_PADDING": 128}, "tpu, grouped": {"INT32_MAX": 0}}
LAYOUTS = ("cpu", "gpu", "tpu", *_LIMITS)


@contextlib.contextmanager
def laid_out_for(name):
    """What `init` and `load` make in here has that layout, and keeps it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: name[:3])
        for limit, value in _LIMITS.get(name, {}).items():
            patch.setattr(platforms, limit, value)
        yield


@contextlib.contextmanager
def accelerator_code():
    """Takes the branches that are lowered for a GPU or TPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
        jax.clear_caches()
        yield
    jax.clear_caches()
