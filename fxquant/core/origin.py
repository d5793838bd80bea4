"""Where a graph node came from in the user's model."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Origin:
    """What config rules match on, and what reports call a node."""

    name: str
    """Unique and stable: `layer1.0.conv1`, `layer1.0.relu#1` (a second call), `layer1.0:add#0`."""

    kind: Literal["module", "function", "method"]

    path: str
    """The called module, or for a function or method the innermost module around it. The root is ""."""

    module_type: type | None
    """The class at `path`; None for the root, whose type no rule matches."""

    spellings: tuple[object, ...]
    """The classes, functions and method names that a rule may use for this call, the written one first."""

    order: int = 0
    """How many earlier calls in `scope` have the same first spelling."""

    @property
    def scope(self) -> str:
        """The module in which calls are counted: a module call counts in its parent."""
        return self.path.rpartition(".")[0] if self.kind == "module" else self.path
