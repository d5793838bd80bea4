"""What the library raises and warns. A message names the layer or file, the cause and the remedy."""


class FxQuantError(Exception):
    """Base of every error that the library raises on purpose."""


class ConfigError(FxQuantError, ValueError):
    """An argument or a configuration that cannot be honoured."""


class StateError(ConfigError, RuntimeError):
    """A state_dict or observer state that does not fit. torch raises a RuntimeError for those, so this is one too."""


class CaptureError(FxQuantError, RuntimeError):
    """A model whose code cannot be turned into one faithful graph."""


class InputError(FxQuantError, RuntimeError):
    """An input that the model cannot take."""


class FxQuantWarning(UserWarning):
    """The result is right, but not what the caller probably hoped for."""


CALL_FAILURES = (FxQuantError, AssertionError, IndexError, RuntimeError, TypeError, ValueError)
"""What a model raises for inputs that it cannot take."""
