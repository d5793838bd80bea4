"""Matches a chain of ops, each link optional, and keeps the reason when a link is rejected."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from fxquant.graph.facts import name_of
from fxquant.graph.registry import Call, Op, call_of


@dataclass
class Match:
    root: Call[Any]
    links: dict[str, Call[Any]] = field(default_factory=dict)
    rejection: str | None = None

    @property
    def last(self) -> Node:
        """The node that gives the chain's result."""
        return next(reversed(self.links.values()), self.root).node


@dataclass(frozen=True)
class Link:
    capture: str
    op: type[Op]
    objection: Callable[[Match, Call[Any]], str | None]
    """Why a call of `op` cannot join the chain so far, or None if it can."""


def match_chain(root: Call[Any, Any], links: Sequence[Link]) -> Match:
    """Follow `root`'s result through as many of `links` as fit, in their order."""
    match = Match(root)
    for link in links:
        call = next(filter(None, (call_of(user, link.op) for user in match.last.users)), None)
        if call is None:
            continue
        others = [name_of(user) for user in match.last.users if user is not call.node]
        reason = f"its input is also read by {others[0]}" if others else link.objection(match, call)
        if reason is not None:
            match.rejection = f"{name_of(call.node)} is not fused: {reason}"
            break
        match.links[link.capture] = call
    return match
