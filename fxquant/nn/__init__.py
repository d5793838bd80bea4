"""Modules: convs with same padding at any stride, and the reference layers."""

from fxquant.nn import reference
from fxquant.nn.functional import FloatFunctional
from fxquant.nn.same import SameConv1d, SameConv2d, SameConv3d

__all__ = ["FloatFunctional", "SameConv1d", "SameConv2d", "SameConv3d", "reference"]
