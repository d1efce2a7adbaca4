"""The objects that configure a buffer or a read. Each checks its own arguments."""

from jaxreplay.options.frame_stack import FrameStack
from jaxreplay.options.hindsight import Hindsight
from jaxreplay.options.prioritized import Prioritized
from jaxreplay.options.starts import Starts

__all__ = ["FrameStack", "Hindsight", "Prioritized", "Starts"]
