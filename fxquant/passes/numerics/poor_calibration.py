"""Warns of calibration that cannot have shown the ranges of real data. The observers' state alone tells."""

from collections.abc import Sequence

from torch.fx import Node

from fxquant.core.errors import warn
from fxquant.graph.edits import module_of
from fxquant.graph.model import Model
from fxquant.observers.kinds import is_a
from fxquant.observers.site import ObserverSite


def check_graph_calibration(prepared: Model) -> None:
    sites, first = list[ObserverSite](), list[ObserverSite]()
    observed: set[Node] = set()
    for node in prepared.graph.nodes:
        if not observed.isdisjoint(node.all_input_nodes):
            observed.add(node)
        if isinstance(site := module_of(node), ObserverSite) and site.has_data:
            sites.append(site)
            first += [] if node in observed else [site]
            observed.add(node)
    check_calibration(sites, first)


def check_calibration(sites: Sequence[ObserverSite], first: Sequence[ObserverSite]) -> None:
    """`sites` have data, and `first` are those that no other comes before.

    Only they can show a constant input: padding and biases give the later ones a range of sorts. One constant input
    among others is no fault, since a first state or a mask may well be the same in every call.
    """
    if not first or all(is_a(site.observer, "FixedQParamsObserver") for site in sites):
        return
    seen = [site.channels for site in first]
    if not any(each.minimum.any() or each.maximum.any() for each in seen):
        fault = "only zeros"
    elif all(int(site.channels.count.max()) == 1 for site in sites):
        fault = "only one row"
    elif all(each.minimum.equal(each.maximum) for each in seen):
        fault = "only constant values"
    else:
        return
    warn(
        f"Calibration showed {fault} to {first[0].name!r}, so the ranges will not fit real data. Calibrate on "
        'a few dozen real samples, or use mode="dynamic", which needs none.'
    )
