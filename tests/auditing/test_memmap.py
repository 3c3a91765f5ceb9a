import pytest
import torch

from earmark import cache
from earmark.auditing import memmap
from earmark.auditing.whitening import whiten_features


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("max_bytes", [0, 100, 10**6])
def test_concatenate_blocks_is_equal_in_memory_and_mapped(dtype, max_bytes, tmp_path, monkeypatch):
    monkeypatch.setenv("EARMARK_CACHE", str(tmp_path))
    monkeypatch.setattr(memmap, "_MAX_IN_MEMORY_BYTES", max_bytes)
    table = torch.arange(150.0, dtype=dtype).view(3, 50).T
    joined = memmap.concatenate_blocks(iter(table.split(7)))
    assert joined.equal(table)
    assert joined.untyped_storage().resizable() == (max_bytes > table.nbytes)
    assert joined.add_(1).equal(table + 1)
    assert not cache.measure_usage().bytes


def test_concatenate_blocks_avoids_a_read_only_cache(monkeypatch):
    directories, open_temporary_file = [], memmap.TemporaryFile
    monkeypatch.setattr(memmap, "_MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(memmap.os, "access", lambda *_: False)
    monkeypatch.setattr(
        memmap, "TemporaryFile", lambda dir: directories.append(dir) or open_temporary_file(dir=dir)
    )
    assert memmap.concatenate_blocks([torch.ones(2, 3)]).sum() == 6
    assert directories == [memmap.gettempdir()]


def test_whiten_features_is_equal_in_memory_and_mapped(monkeypatch):
    features = torch.randn(5000, 20, generator=torch.Generator().manual_seed(0)).half()
    indices = torch.arange(5000)
    arguments = features, indices % 3, torch.ones(5000, dtype=torch.bool), indices
    expected = whiten_features(*arguments)
    monkeypatch.setattr(memmap, "_MAX_IN_MEMORY_BYTES", 0)
    assert whiten_features(*arguments).equal(expected)
