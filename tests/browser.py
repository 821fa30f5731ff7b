"""Opening a local page in Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")


def title_as_json(page):
    """Load a page at 1200 x 900 pixels, and return the JSON that its script has put into its title."""
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags = [*flags.split(), "disable-sync", "window-size=1200,900", "dump-dom", f"user-data-dir={page.parent / 'own'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")  # it does not start as root without
    command = [CHROMIUM, *(f"--{flag}" for flag in flags), page.as_uri()]
    document = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, check=True).stdout
    return json.loads(html.unescape(re.search(r"<title>(.*?)</title>", document)[1]))
