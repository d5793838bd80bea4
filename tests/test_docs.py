"""The pages whose code stands on its own run as printed."""

import re

import pytest


@pytest.mark.parametrize("page", ["README.md", "docs/accuracy.md", "docs/convolutions.md", "docs/qat.md"])
def test_the_code_runs(page, pytestconfig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (pytestconfig.rootpath / page).read_text(), re.S):
        exec(code, names)
    assert names["fxquant"].summary(names["int8"]).int8_share > 0
