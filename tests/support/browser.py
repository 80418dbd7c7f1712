"""A real browser, for the tests that `make test-slow` runs."""

import shutil
from contextlib import contextmanager

import pytest

QUIET_BROWSER = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextmanager
def browser_page(width, height):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=QUIET_BROWSER)
        yield browser.new_page(viewport={"width": width, "height": height})
