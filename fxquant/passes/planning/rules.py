"""A config mapping, with the module paths that its rules are checked against."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.fx import Graph

from fxquant.capture.copies import paths_and_aliases
from fxquant.config.mapping import as_mapping
from fxquant.config.options import PrepareOptions
from fxquant.config.resolve import NestedMappings, kept_float_at_convert, resolve
from fxquant.config.scheme import Scheme
from fxquant.core.origin import Origin
from fxquant.graph.facts import facts
from fxquant.graph.meta import MODULE_PATHS
from fxquant.graph.model import Model
from fxquant.passes.planning.plan import PLAN


@dataclass(frozen=True)
class Rules:
    mapping: Any
    paths: Sequence[str]
    aliases: Mapping[str, str]
    """For the paths that origins don't use (a shared module's others, a wrapper's), the one that they do."""
    observed: Mapping[str, type]
    """By path, the classes that replace the user's own modules."""
    opaque: Collection[str]
    """The paths of the modules that are kept whole."""

    @classmethod
    def of(cls, options: PrepareOptions, source: nn.Module) -> "Rules":
        return cls(options.mapping, *paths_and_aliases(source), options.observed, options.opaque)

    def resolve(self, graph: Graph) -> dict[str, Scheme | None]:
        """Each call's scheme, by the name of its origin."""
        origins = [origin for node in graph.nodes if (origin := facts(node).origin)]
        return resolve(self.mapping, origins, self.paths, self.aliases)

    def singles_out(self, origin: Origin, *, by_ancestors: bool) -> bool:
        """Whether a rule other than the global one gives this call a QConfig.

        Without `by_ancestors`, a regex does not count, nor does a rule for a module around the called one.
        """
        rules = as_mapping(self.mapping.outer if isinstance(self.mapping, NestedMappings) else self.mapping)
        rules.set_global(None).allow_unmatched()
        if not by_ancestors:
            rules.module_name_regex_qconfigs.clear()
            named = rules.module_name_qconfigs
            rules.module_name_qconfigs = {
                name: named[name] for name in (origin.name, origin.path) if name in named
            }
        return resolve(rules, [origin], self.paths, self.aliases)[origin.name] is not None


def layers_set_to_float(prepared: Model, mapping: Any) -> frozenset[str]:
    """The graph's names for the layers that a mapping given at conversion takes back to float."""
    origins = {node.name: origin for node in prepared.graph.nodes if (origin := facts(node).origin)}
    plan = PLAN.of(prepared)
    schemes = {**{name: group.scheme for name, group in plan.groups.items()}, **plan.tables}
    planned = {origins[name].name: scheme for name, scheme in schemes.items()}
    kept = kept_float_at_convert(planned, mapping, list(origins.values()), MODULE_PATHS.of(prepared))
    return frozenset(name for name in schemes if origins[name].name in kept)
