"""The page in Chromium: the one on PATH, or the one that FASTCORE_AT_BROWSER names."""

import base64
import os
import shutil
from xml.etree import ElementTree

import pytest

import fastcore_at as fat
from fastcore_at.reporting.manifest import Cell, Row
from tests.reporting.support import CLASS_NAMES, HOSTILE, done, write_sweep


@pytest.fixture
def page():
    if not (browser := os.environ.get("FASTCORE_AT_BROWSER")):
        pytest.importorskip("playwright")
        browser = shutil.which("chromium") or pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=browser) as opened:
        # The page's policy is only a second defence, and must not hide a lapse in the escaping.
        yield opened.new_page(bypass_csp=True, offline=True, viewport={"width": 1200, "height": 800})


def test_the_page_stands_alone_and_names_stay_text(page, forge, runs, tmp_path):
    cells = [done(forge("a", 40, features=HOSTILE[0], scored={"warnings": [HOSTILE[1]]}))]
    rows = [Row(HOSTILE[3], "law", cells=cells)]
    rows += [Row(text, text, cells=[Cell(0, "b", "failed", text)]) for text in HOSTILE if text != HOSTILE[3]]
    write_sweep(runs, rows, title=HOSTILE[1], notes=HOSTILE)
    fat.report(runs, out=(file := tmp_path / "alone" / "page.html"), samples=24)

    trouble, requests = [], []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file.as_uri())
    assert trouble == []
    assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]

    assert page.title() == page.inner_text("h1") == HOSTILE[1]
    labels = page.locator("tbody th").all_inner_texts()
    assert sorted(filter(None, labels)) == sorted(HOSTILE)
    assert page.locator("script, [onerror]").count() == 0
    assert HOSTILE[1] in page.locator(".alarm").first.inner_text()
    page.get_by_text("Settings", exact=True).click()
    assert page.get_by_text(f"features={HOSTILE[0]}").is_visible()

    titles = ["Robustness curves", "Attack strength", "Training", "Loss surface", "Adversarial examples"]
    assert page.locator("h3").all_inner_texts() == titles
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * len(titles)
    sources = page.evaluate("[...document.images].map(image => image.src.split(',')[1])")
    texts = [set(ElementTree.fromstring(base64.b64decode(source)).itertext()) for source in sources]
    assert HOSTILE[3] in texts[0] and set(CLASS_NAMES) & texts[-1]

    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
