"""Applying a mapping's rules to the calls of a graph."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fxquant.config.mapping import QConfigMapping, as_mapping
from fxquant.config.qconfig import QConfig
from fxquant.config.scheme import Scheme, reuses_input, scheme_of
from fxquant.config.spelling import nearest
from fxquant.core.errors import ConfigError
from fxquant.core.origin import Origin


@dataclass(frozen=True)
class NestedMappings:
    """A mapping, except inside some submodules, whose own mappings count paths from themselves."""

    outer: Any
    inner: Mapping[str, Any]


def resolve(
    mapping: Any,
    origins: Sequence[Origin],
    module_paths: Sequence[str],
    aliases: Mapping[str, str] | None = None,
) -> dict[str, Scheme | None]:
    """The scheme of each call, by `Origin.name`. None means float; a `mapping` of None, the defaults.

    `aliases` maps the other paths of a shared module to the one that origins use. Rules may name either.
    """
    if isinstance(mapping, NestedMappings):
        schemes = resolve(mapping.outer, origins, module_paths, aliases)
        for root, inner in mapping.inner.items():
            within = {o.name: _seen_from(root, o) for o in origins if root in _lineage(o.path)}
            paths = [path.removeprefix(f"{root}.") for path in module_paths if path.startswith(f"{root}.")]
            own = resolve(inner, list(within.values()), paths)
            schemes.update({name: own[origin.name] for name, origin in within.items()})
        return schemes
    rules = as_mapping(mapping)
    other_paths = defaultdict(list)
    for alias, path in (aliases or {}).items():
        other_paths[path].append(alias)
    by_order, idle_orders = _match_orders(rules, origins)
    if not rules.unmatched_allowed:
        _refuse_unmatched(rules, origins, module_paths, idle_orders)

    @functools.cache
    def by_path(path: str) -> list[QConfig | None]:
        names, regexes = rules.module_name_qconfigs, rules.module_name_regex_qconfigs
        paths = [path, *other_paths[path]]
        nearest_first = itertools.chain(*itertools.zip_longest(*map(_lineage, paths)))
        found = [names[ancestor] for ancestor in nearest_first if ancestor in names]
        return found + [regexes[regex] for regex in regexes if any(re.match(regex, p) for p in paths)]

    def strongest_first(origin: Origin) -> Iterator[QConfig | None]:
        for named in (by_order, rules.module_name_qconfigs):
            if origin.name in named:
                yield named[origin.name]
        yield from by_path(origin.path)
        for spelling in (origin.module_type, *origin.spellings):
            if spelling in rules.object_type_qconfigs:
                yield rules.object_type_qconfigs[spelling]
        yield rules.global_qconfig

    meanings: dict[int, list[Scheme | None]] = {}

    def choose(origin: Origin) -> Scheme | None:
        for qconfig in strongest_first(origin):
            if id(qconfig) not in meanings:
                try:
                    meanings[id(qconfig)] = [] if reuses_input(qconfig) else [scheme_of(qconfig)]
                except ConfigError as error:
                    raise ConfigError(f"{origin.name!r}: {error}") from error
            if meanings[id(qconfig)]:
                return meanings[id(qconfig)][0]
        return None

    return {origin.name: choose(origin) for origin in origins}


def kept_float_at_convert(
    planned: Mapping[str, Scheme], mapping: Any, origins: Sequence[Origin], module_paths: Sequence[str]
) -> set[str]:
    """The planned layers, by `Origin.name`, that a mapping given at conversion takes back to float."""
    schemes = resolve(mapping, origins, module_paths)
    for name, before in planned.items():
        if (after := schemes[name]) is not None and not before.means(after):
            raise ConfigError(
                f"The mapping given at conversion changes the QConfig of {name!r}, whose observers are "
                "already in place. It may only set layers to None; otherwise call prepare_fx again."
            )
    return {name for name in planned if schemes[name] is None}


def _seen_from(root: str, origin: Origin) -> Origin:
    path = origin.path.removeprefix(root).removeprefix(".")
    return replace(origin, name=origin.name.removeprefix(root).lstrip(".:"), path=path)


def _lineage(path: str) -> Iterator[str]:
    """`path` and its ancestors, nearest first, without the root."""
    while path:
        yield path
        path = path.rpartition(".")[0]


def _match_orders(
    rules: QConfigMapping, origins: Sequence[Origin]
) -> tuple[dict[str, QConfig | None], list[tuple[str, Any, int]]]:
    """The QConfig of each call that an order rule names, and the rules that name none."""
    if not rules.module_name_object_type_order_qconfigs:
        return {}, []
    calls: dict[tuple[str, object, int], str] = {}
    for part in (slice(1), slice(1, None)):  # as written before any other spelling
        for origin in origins:
            for spelling in origin.spellings[part]:
                calls.setdefault((origin.scope, spelling, origin.order), origin.name)
    orders = rules.module_name_object_type_order_qconfigs
    return {calls[key]: orders[key] for key in orders if key in calls}, [k for k in orders if k not in calls]


def _refuse_unmatched(
    rules: QConfigMapping,
    origins: Sequence[Origin],
    module_paths: Sequence[str],
    idle_orders: list[tuple[str, Any, int]],
) -> None:
    called = {origin.path for origin in origins}
    in_graph = {ancestor for path in called for ancestor in _lineage(path)}
    paths = sorted(in_graph.union(module_paths) - {""})
    names = {*paths, *(origin.name for origin in origins)}
    problems = [
        f"set_module_name({name!r}) matches no module. "
        + (nearest(name, sorted(names)) if name else "For the whole model, use set_global.")
        for name in rules.module_name_qconfigs
        if name not in names
    ]
    # A regex is tried on the calls' own paths, so matching only a container of them does nothing.
    targets = sorted(called.union(set(paths) - in_graph))
    problems += [
        f"set_module_name_regex({regex!r}) matches the start of no layer's path. {nearest(regex, targets)}"
        for regex in rules.module_name_regex_qconfigs
        if not any(re.match(regex, path) for path in targets)
    ]
    for scope, spelling, index in idle_orders:
        calls = [_order_rule(o.scope, o.spellings[0], o.order) for o in origins if o.spellings]
        rule = _order_rule(scope, spelling, index)
        problems.append(f"set_module_name_object_type_order({rule}) matches no call. {nearest(rule, calls)}")
    if problems:
        remedy = "Correct the rule, or call allow_unmatched() on fxquant's QConfigMapping to skip such rules."
        raise ConfigError("\n".join([*problems, remedy]))


def _order_rule(scope: str, spelling: object, index: int) -> str:
    return f"{scope!r}, {getattr(spelling, '__name__', None) or repr(spelling)}, {index}"
