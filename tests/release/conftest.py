import tarfile
from pathlib import Path

import pytest

ARCHIVES = Path(__file__).parent / "178e130"


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The working directory, with everything that commit 178e130 stored unpacked in it."""
    for file in ARCHIVES.glob("*.tar.xz"):
        with tarfile.open(file) as archive:
            archive.extractall(tmp_path, filter="data")
    for config in tmp_path.rglob("config.json"):
        config.write_text(config.read_text().replace("{ROOT}", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path
