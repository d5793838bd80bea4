"""Sizes that a first capture would fix, though the model takes any."""

import pytest
import torch
from torch import nn

import fxquant
from fxquant.capture.boundary import Boundary
from fxquant.capture.checks.size_caches import filled_caches
from fxquant.core.errors import InputError
from tests.support.checks import assert_matches
from tests.support.nets import conv, image, net


def grid(x):
    return torch.arange(x.shape[2]).unsqueeze(1) * 0.1 + torch.arange(x.shape[3]) * 0.2


def keyed_by_shape(m, x):
    if m.shape != x.shape:
        m.shape, m.grid = x.shape, grid(x)
    return m.conv(x) + m.grid


def keyed_by_sizes(m, x):
    if m.shape != (x.shape[2], x.shape[3]):
        m.shape, m.grid = (x.shape[2], x.shape[3]), grid(x)
    return m.conv(x) + m.grid


def keyed_by_itself(m, x):
    if m.grids[0].shape != x.shape[2:]:
        m.grids[0] = grid(x)
    return m.conv(x) + m.grids[0]


def keyed_in_a_dict(m, x):
    if m.table["width"] != x.shape[3] or m.table["height"] != x.shape[2]:
        m.table.update(width=x.shape[3], height=x.shape[2], grid=grid(x))
    return m.conv(x) + m.table["grid"]


def cached(forward):
    table = {"width": None, "height": None}
    return net(forward, conv=conv(), shape=None, grid=None, grids=[torch.empty(0)], table=table)


@pytest.mark.parametrize("frontend", ["symbolic", "export"])
@pytest.mark.parametrize("forward", [keyed_by_shape, keyed_by_sizes, keyed_by_itself, keyed_in_a_dict])
@pytest.mark.parametrize("last_run", [None, (8, 8), (6, 10)])
def test_a_cache_for_the_last_size_fixes_none(forward, last_run, frontend):
    model = cached(forward)
    if last_run:
        model(image(4, *last_run, batch=1))
    prepared = fxquant.prepare_fx(model, None, (image(batch=1),), frontend=frontend)
    for x in (image(batch=1), image(batch=3), image(4, 6, 10, batch=1)):
        assert_matches(model, prepared, (x,), 90)


def test_a_cache_whose_code_cannot_be_captured_is_held_as_it_is():
    def forward(m, x):
        if m.shape != x.shape[2:]:
            m.shape, m.grid = x.shape[2:], torch.from_numpy(grid(x).numpy() * 2)
        return m.conv(x) + m.grid

    model = cached(forward)
    model(image())
    prepared = fxquant.prepare_fx(model, None, (image(),))
    assert_matches(model, prepared, (image(batch=3),), 90)
    with pytest.raises(InputError):
        prepared(image(4, 6, 10))


def test_what_is_kept_from_the_first_inputs_values_is_no_cache():
    def forward(m, x):
        if m.shape != x.shape:
            m.shape, m.grid = x.shape, x * 1
        return m.conv(x) - m.grid

    model = cached(forward)
    model(first := image())
    assert_matches(model, fxquant.prepare_fx(model, None, (first,)), (image(),), 90)


def test_a_batch_of_one_is_freed_where_the_code_only_expands_for_others():
    def forward(m, x):
        positions = m.positions if x.shape[0] == 1 else m.positions.expand(x.shape[0], -1)
        return m.fc(x) + positions

    model = net(forward, fc=nn.Linear(4, 4), positions=nn.Parameter(torch.randn(1, 4)))
    prepared = fxquant.prepare_fx(model, None, (torch.randn(1, 4),))
    for batch in (1, 3):
        assert_matches(model, prepared, (torch.randn(batch, 4),), 90)


def test_a_batch_of_one_stays_fixed_where_its_branch_computes_something_else():
    model = net(lambda m, x: m.fc(x) * (2 if x.shape[0] == 1 else 3), fc=nn.Linear(4, 4))
    prepared = fxquant.prepare_fx(model, None, (torch.randn(1, 4),))
    assert_matches(model, prepared, (torch.randn(1, 4),), 90)
    with pytest.raises(InputError, match=r"x.shape\[0\] == 1"):
        prepared(torch.randn(3, 4))


def test_gpt2_without_a_cache_takes_any_batch():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "n_layer": 1, "n_embd": 32, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False)).eval()
    prepared = fxquant.prepare_fx(model, None, (torch.randint(50, (1, 7)),))
    for shape in ((1, 5), (3, 9), (2, 1), (1, 1)):
        assert_matches(model, prepared, (torch.randint(50, shape),), 90)


@pytest.mark.parametrize(
    ("persistent", "probes"), [(True, []), (False, [(1, 136, 8), (1, 136, 4), (2, 136, 4)])]
)
def test_the_search_for_caches_keeps_to_small_inputs(persistent, probes):
    seen = []

    def forward(m, x):
        y = m.conv(x)[:, m.order]
        assert y.shape[2] > 100
        seen.append((y.shape[0], *y.shape[2:]))
        return y

    model = net(forward, conv=conv())
    model.register_buffer("order", torch.randperm(4), persistent=persistent)
    assert filled_caches(model, Boundary.of(model, (image(4, 200, 8, batch=1),), None)) == []
    assert seen[1:] == probes
