"""The report, in a headless Chromium."""

import contextlib
import shutil
from collections import OrderedDict

import pytest
import torch
from torch import nn

import fxquant
from fxquant.capture.batches import as_arguments
from fxquant.core.qparams import ActivationQParams
from fxquant.debug.histograms import BINS, Histogram
from fxquant.debug.measurement import measure
from fxquant.debug.report import measured_page
from tests.support.checks import converted_on, prepared_on
from tests.support.nets import Block, TinyResNet, conv, image, net

_BROWSERS = ("chromium", "chromium-browser", "google-chrome")
_NO_BACKGROUND_TRAFFIC = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, _BROWSERS)), None)
    if program is None:
        pytest.skip("Chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=[*_NO_BACKGROUND_TRAFFIC, "--disable-gpu"]
        )


@contextlib.contextmanager
def opened(browser, path, size=(1280, 720)):
    """The page, which must log no error, open no dialog and request nothing but itself."""
    page = browser.new_page(offline=True, viewport={"width": size[0], "height": size[1]})
    problems, requests = [], []
    page.set_default_timeout(120_000)  # a busy machine is no failure
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert problems == []
    assert set(requests) == {path.as_uri()}


def listed(page, column=2):
    return page.locator(f"#panels > div:visible tbody tr:visible td:nth-child({column})").all_text_contents()


def press(page, label):
    page.locator(".choice, thead").get_by_role("button", name=label).first.click()


def test_search_sort_select_colour_and_zoom(browser, tmp_path):
    model, x = TinyResNet(), image(3, 16, 16)
    mapping = fxquant.get_default_qconfig_mapping(mode="static")
    mapping.set_module_name("layer1.1.conv1", fxquant.get_default_qconfig(mode="static", weight_bits=2))
    quantized = converted_on(model, (x,), mapping)
    fxquant.report(model, quantized, iter([x]), tmp_path / "report.html")
    comparison = fxquant.compare(model, quantized, [x])
    worst_first = [row.name for row in comparison.rows]

    with opened(browser, tmp_path / "report.html") as page:
        assert f"{comparison.output_sqnr:.1f} dB" in page.inner_text("#tiles")
        assert comparison.suggestion in page.inner_text("#tiles")
        assert page.inner_text("#details h2") == "layer1.1.conv1"

        assert listed(page)[: len(worst_first)] == worst_first
        assert listed(page, 4)[0] == f"{comparison.worst.effect_sqnr:.1f} dB"
        press(page, "Own SQNR")
        press(page, "Own SQNR")
        best_first = [row.name for row in sorted(comparison.rows, key=lambda row: -row.own_sqnr)]
        assert listed(page)[: len(best_first)] == best_first
        press(page, "#")
        assert (listed(page)[0], listed(page)[-1]) == ("x", "output")

        page.fill("#search", "LAYER1.0 conv")
        assert listed(page) == ["layer1.0.conv1", "layer1.0.conv2"]
        assert page.locator("#graph .node:not(.dim)").count() == 2
        page.press("#search", "Enter")
        assert page.inner_text("#details h2") == "layer1.0.conv2"
        page.fill("#search", "no such layer")
        assert (listed(page), page.inner_text("#matches")) == ([], "No match")
        page.fill("#search", "")

        press(page, "Fit")
        node = page.locator("#graph .node", has=page.locator("text.name", has_text="fc"))
        node.click()
        assert page.inner_text("#details h2") == page.inner_text("tr.selected td:nth-child(2)") == "fc"
        assert page.locator("#details figure .kept").get_attribute("d")

        width = node.bounding_box()["width"]
        press(page, "Zoom in")
        assert node.bounding_box()["width"] > 1.2 * width

        page.locator("#colourings").get_by_text("Time").click()
        assert node.locator(".figure").text_content().endswith(" ms")
        press(page, "Ranges")
        assert page.locator("#ranges figure").count() >= 6
        press(page, "Modules")
        assert {"(model)", "layer1", "layer1.0"} <= set(listed(page, 1))


LONG = "a_backbone_with_a_long_name.encoder_stages_of_the_feature_pyramid.residual_bottleneck"


def nested(path, module):
    for name in reversed(path.split(".")):
        module = nn.Sequential(OrderedDict({name: module}))
    return module


def mixed_mapping():
    mapping = fxquant.get_default_qconfig_mapping(mode="static").set_module_name("last", None)
    return mapping.set_module_name(
        f"body.{LONG}.1.conv2", fxquant.get_default_qconfig(mode="static", weight_bits=2)
    )


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """The report of a model with long names, a poor layer and a float one, prepared on 3 images and timed on 1."""
    torch.manual_seed(0)
    body = nested(LONG, nn.Sequential(*(Block(8) for _ in range(5))))
    parts = {"conv1": nn.Sequential(conv(3, 8)), "conv10": conv(8, 8), "body": body, "to_float": conv(8, 8)}
    model, x = nn.Sequential(OrderedDict(parts, last=conv(8, 8))).eval(), image(3, batch=3)
    quantized, path = (
        converted_on(model, (x,), mixed_mapping()),
        tmp_path_factory.mktemp("page") / "report.html",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fxquant.debug.profile.BUDGET", 0)
        result = measure(model, quantized, [as_arguments(x)], as_arguments(x[:1]))
        path.write_text(measured_page("mixed", quantized, result), "utf-8")
    return model, x, path


def tab_to(page, selector):
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    pytest.fail(f"Tab does not reach {selector}")


def fact(page, term):
    return page.locator(f"#details dt:text-is('{term}') + dd")


@pytest.mark.parametrize("place", ["#tiles", "#details"])
def test_the_line_is_copied_by_keyboard_and_keeps_that_layer_in_float(place, browser, mixed):
    model, x, path = mixed
    with opened(browser, path) as page:
        worst = page.inner_text("#details h2")
        tab_to(page, f"{place} .fix button")
        page.keyboard.press("Enter")
        assert page.inner_text(":focus") == "Copied"
        page.keyboard.press("/")
        page.keyboard.press("ControlOrMeta+V")
        line = page.input_value("#search")
    exec(line, {"qconfig_mapping": (mapping := mixed_mapping())})
    rows = fxquant.summary(converted_on(model, (x,), mapping)).rows
    assert [row.name for row in rows if row.macs and row.mode == "float"] == [worst, "last"]
    assert worst == f"body.{LONG}.1.conv2"


def test_the_outputs_worst_channels_are_shown(browser, mixed):
    model, x, path = mixed
    (output,) = fxquant.compare(model, converted_on(model, (x,), mixed_mapping()), [x]).outputs
    channel = output.worst_channels[0]
    with opened(browser, path) as page:
        page.get_by_text(f"worst channel {channel.sqnr:.1f} dB").click()
        assert listed(page, 6)[0].startswith(f"{channel.index} ({channel.sqnr:.1f} dB), ")


def test_rows_and_figures_are_reached_by_tab(browser, mixed):
    with opened(browser, mixed[2]) as page:
        tab_to(page, "tbody tr")
        for key in ("Tab", "ArrowDown", "Enter"):
            page.keyboard.press(key)
        assert page.inner_text("#details h2") == listed(page)[2]
        press(page, "Ranges")
        tab_to(page, "#ranges figure")
        page.keyboard.press("Space")
        assert page.inner_text("#details h2") == "conv1.0"


_END_IS_SEEN = """element => {
  const text = document.createTreeWalker(element, NodeFilter.SHOW_TEXT).nextNode(), end = new Range();
  end.setStart(text, text.length - 1);
  end.setEnd(text, text.length);
  const { x, y, width, height } = end.getBoundingClientRect();
  return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}"""


@pytest.mark.parametrize("size", [(1280, 720), (1024, 640)])
def test_what_matters_is_in_view_on_a_laptop(size, browser, mixed):
    with opened(browser, mixed[2], size) as page:
        ends = ("#tiles .wide .link", "#tiles code", "#details h2", "#details code", "#details .fix button")
        for selector in (*ends, "tr.selected td:nth-child(2)", "tbody tr:nth-child(10) td:nth-child(2)"):
            assert page.locator(selector).first.evaluate(_END_IS_SEEN), selector
        assert page.evaluate(
            "[document.documentElement.scrollWidth, document.documentElement.scrollHeight]"
        ) == [*size]
        page.fill("#search", "bottleneck.1.conv2")
        press(page, "Ranges")
        assert page.locator("#ranges figure:visible b").first.evaluate(_END_IS_SEEN)


def test_a_node_leads_to_its_inputs_and_readers_and_its_edges_are_on_top(browser, mixed):
    with opened(browser, mixed[2]) as page:
        inputs = fact(page, "Inputs").locator("button").all_text_contents()
        assert sorted(inputs) == [f"body.{LONG}.0.conv2", f"body.{LONG}.1.conv1"]
        near = page.locator(".edge").evaluate_all("edges => edges.map((edge) => edge.matches('.near'))")
        assert near == sorted(near) and sum(near) == 4 < len(near)
        fact(page, "Inputs").get_by_text("1.conv1").click()
        assert page.inner_text("#details h2").endswith("1.conv1")
        assert fact(page, "Readers").inner_text() == f"body.{LONG}.1.conv2"
        page.go_back()
        assert page.inner_text("#details h2").endswith("1.conv2")


def test_the_search_takes_captions_and_precisions_and_ranks_modes_first(browser, mixed):
    with opened(browser, mixed[2]) as page:
        page.fill("#search", "conv10:in")
        assert listed(page) == ["conv10"]
        page.fill("#search", "float")
        assert (page.inner_text("#details h2"), listed(page)[:2]) == ("last", ["last", "to_float"])
        page.fill("#search", "int8 conv")
        assert {"conv1.0", "conv10", "to_float"} <= set(listed(page)[:13]) and "last" not in listed(page)[:13]


def test_a_module_shows_only_its_own_layers_and_back_undoes_that(browser, mixed):
    with opened(browser, mixed[2]) as page:
        everything = listed(page)
        press(page, "Modules")
        modules = listed(page, 1)
        page.locator("tbody tr:visible").get_by_text("conv1", exact=True).click()
        assert {name.partition(":")[0] for name in listed(page)} == {"conv1.0"}
        page.go_back()
        assert listed(page, 1) == modules
        press(page, "Layers")
        assert listed(page) == everything

        page.fill("#search", "conv10")
        page.goto("about:blank")
        page.go_back()
        assert (page.input_value("#search"), listed(page)) in (("", everything), ("conv10", ["conv10"]))


def test_a_rows_shape_and_cost_are_of_one_input(browser, mixed):
    _, x, path = mixed
    with opened(browser, path) as page:
        for name in ("conv10", "last"):
            page.fill("#search", name)
            assert "\u00d7".join(map(str, (" 1", 8, *x.shape[2:]))) in fact(page, "Result").inner_text()
            assert f" {x[0, 0].numel() * 8 * 72:,} MACs" in fact(page, "Cost").inner_text()


def test_the_graphs_of_a_model_that_keeps_its_class_have_shapes_and_follow_each_other(browser, tmp_path):
    def forward(m, x):
        return m.second(m.first(x) if x.abs().max() < 100 else x)

    model = net(forward, **{name: nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for name in ("first", "second")})
    quantized = fxquant.quantize_dynamic(model)
    quantized(torch.randn(3, 8))
    fxquant.report(model, quantized, [torch.randn(5, 8)], tmp_path / "report.html")
    with opened(browser, tmp_path / "report.html") as page:
        page.fill("#search", "second.0")
        assert fact(page, "Result").inner_text() == "float32 5\u00d78"
        first, second = (
            page.locator(".node", has=page.locator(f"title:text-is('{name}.0')")).bounding_box()["y"]
            for name in ("first", "second")
        )
        assert first < second


def test_a_prepared_dump_leaves_undecided_ops_open(browser, tmp_path):
    mapping = fxquant.get_default_qconfig_mapping().set_module_name(
        "0", fxquant.get_default_qconfig(mode="static")
    )
    prepared = prepared_on(nn.Sequential(conv(), nn.MaxPool2d(2), conv()).eval(), (image(),), mapping)
    fxquant.dump_graph(prepared, tmp_path / "graph.html")
    with opened(browser, tmp_path / "graph.html") as page:
        static, *undecided = (
            page.locator(".node", has=page.locator(f"title:text-is('{name}')"))
            .locator("rect")
            .get_attribute("fill")
            for name in "012"
        )
        assert static not in undecided and len(set(undecided)) == 1
        assert "undecided" in page.inner_text("#legend")


def test_names_stay_text(browser, oddly_named, tmp_path):
    (model, names), x = oddly_named, image()
    prepared = prepared_on(model, (x,))
    fxquant.dump_graph(prepared, tmp_path / "graph.html")
    fxquant.report(model, fxquant.convert_fx(prepared), [x], tmp_path / "report.html", title=names[2])
    shown = [name.replace("\n", "\\n").replace("\a", "\\u0007") for name in names]
    for file, title in (("graph.html", "Model graph"), ("report.html", names[2])):
        with opened(browser, tmp_path / file) as page:
            assert set(shown) <= set(listed(page))
            for name in shown:
                page.fill("#search", name)
                assert page.text_content("#details h2") == name
            press(page, "Ranges")
            assert page.inner_text("h1") == title
            assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_a_thousand_layers(browser, tmp_path):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(1000)))
    fxquant.dump_graph(torch.fx.symbolic_trace(model), tmp_path / "graph.html")
    with opened(browser, tmp_path / "graph.html") as page:
        page.fill("#search", "_987")
        node, pane = page.locator(".node.selected").bounding_box(), page.locator("#graph").bounding_box()
        assert page.inner_text("#details h2") == "_987"
        assert pane["y"] < node["y"] < pane["y"] + pane["height"]
        assert node["width"] > 200
        assert page.locator(".node").count() < 100
        page.fill("#search", "")
        assert page.locator("tr.selected td:nth-child(2)").evaluate(_END_IS_SEEN)
        assert page.inner_text("tr.selected td:nth-child(2)") == "_987"
        page.fill("#search", "_0")
        page.fill("#search", "linear")
        page.locator("tbody tr").nth(99).scroll_into_view_if_needed()
        assert page.locator("tbody tr").nth(150).locator("td").nth(1).inner_text() == "_150"


def test_a_failed_report_leaves_the_earlier_one(tmp_path):
    model, path = TinyResNet(), tmp_path / "report.html"
    path.write_text("earlier")
    with pytest.raises(fxquant.FxQuantError, match="batch 0"):
        fxquant.report(model, converted_on(model, (image(3),)), [image(5)], path)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "earlier")]


def test_histograms_from_batches_and_from_observers_count_alike():
    x, grid, observer = torch.randn(2000).relu(), ActivationQParams(0.005, 0), fxquant.HistogramObserver()
    observer(x)
    counted = Histogram.around("x", grid)
    counted.add(torch.cat([x, torch.tensor([torch.nan, torch.inf])]))
    for histogram in (counted, Histogram.of_observer("x", grid, observer)):
        assert (histogram.low, histogram.high) == (0, pytest.approx(1.275))
        assert histogram.total == pytest.approx(2000, abs=10)
        assert histogram.clipped == pytest.approx(int((x > 1.2775).sum()), abs=3)
        assert histogram.counts[BINS // 6] == pytest.approx(int((x < 1.275 / 64).sum()), abs=3)
