import os
import shutil

import pytest

from daskgen.pipeline import study

CHROMIUM_FLAGS = (
    "--headless --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1280,900 "
    "--use-angle=swiftshader --enable-unsafe-swiftshader"
)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Chromium, which records its requests and its console."""
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    profile = f"--user-data-dir={tmp_path_factory.mktemp('chromium')}"
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for argument in [*CHROMIUM_FLAGS.split(), profile, *["--no-sandbox"] * is_root]:
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium


@pytest.fixture
def stub_report(monkeypatch):
    def write_notes(results, ssf, temporary_path):
        (temporary_path / "report.html").write_text("\n".join(results.notes))

    monkeypatch.setattr(study, "write_report", write_notes)
