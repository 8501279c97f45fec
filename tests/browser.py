"""Headless Chromium, which reaches for nothing but the page."""

import contextlib
import os
import shutil

import pytest
from selenium import webdriver

HOSTILE = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script> 1"
QUIET = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync
    --disable-background-networking --disable-component-update --no-proxy-server"""


@contextlib.contextmanager
def browser(profile):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for argument in (*QUIET.split(), f"--user-data-dir={profile}", *["--no-sandbox"] * is_root):
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as window:
        yield window
