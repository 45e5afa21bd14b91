import csv
import io
import json

import datasets
import pytest


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(cache))
    return cache


@pytest.fixture
def write(tmp_path):
    """Write bytes, text, or rows (as the JSON Lines, CSV or TSV that the name suggests), and return the path."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list) and path.suffix in (".csv", ".tsv"):
            table = csv.DictWriter(text := io.StringIO(), content[0], delimiter="," if path.suffix == ".csv" else "\t")
            table.writeheader()
            table.writerows(content)
            content = text.getvalue()
        elif isinstance(content, list):
            content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
