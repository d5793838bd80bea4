"""Models that keep their class. `layers` puts each weight in int8, and `graphs` fuses what can be captured."""

from fxquant.eager import replacing  # noqa: F401 - it registers its hook
