"""Replay in RAM or on disk, for buffers that outgrow the device and for actors in threads."""

from jaxreplay.host.prefetch import prefetch
from jaxreplay.host.rate_limit import RateLimit
from jaxreplay.host.replay import Replay
from jaxreplay.host.worker import Closed

__all__ = ["Closed", "RateLimit", "Replay", "prefetch"]
