"""The report, in a headless Chromium."""

import contextlib
import shutil

import pytest
import torch
from torch import nn

import fxquant
from fxquant.core.qparams import ActivationQParams
from fxquant.debug.histograms import BINS, Histogram
from tests.support.checks import converted_on, prepared_on
from tests.support.nets import TinyResNet, image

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
def opened(browser, path):
    """The page, which must log no error, open no dialog and request nothing but itself."""
    page, problems, requests = browser.new_page(offline=True), [], []
    page.set_default_timeout(120_000)  # a busy machine is no failure
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert problems == []
    assert requests == [path.as_uri()]


def listed(page, column=2):
    return page.locator(f"#panels > div:visible tbody tr:visible td:nth-child({column})").all_text_contents()


def press(page, label):
    page.get_by_role("button", name=label).first.click()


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
        press(page, "Own SQNR")
        assert listed(page)[: len(worst_first)] == worst_first[::-1]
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
