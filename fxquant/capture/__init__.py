"""From a user's model to one graph form, checked against the model."""

from fxquant.capture.capture import Captured, capture

__all__ = ["Captured", "capture"]
