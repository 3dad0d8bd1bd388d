import os
import sys
import tempfile
from types import SimpleNamespace

import pytest
from hypothesis import settings

# No test may download anything, or depend on weights that happen to be cached.
_empty_cache = tempfile.TemporaryDirectory()
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=_empty_cache.name)
# pytest-xdist starts one process per core, so each uses one thread.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _isolate_directories(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CILCORE_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.delenv("CILCORE_CACHE_GB", raising=False)


@pytest.fixture
def use_shallow_gfnet(monkeypatch):
    monkeypatch.setattr("cilcore_fusion.gfnet.DEPTHS", (1, 1, 1, 1))


@pytest.fixture
def cli(monkeypatch, capsys):
    """Return a function that runs the CLI in this process, which avoids importing torch again."""
    from cilcore.cli.main import main

    def run_cli(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["cilcore", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        out, err = capsys.readouterr()
        assert exit_.value.code == status, err
        return SimpleNamespace(out=out, err=err)

    return run_cli
