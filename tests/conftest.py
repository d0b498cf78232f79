import atexit
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
# Never the user's cache, and one too small for any entry: a test that compares two runs must compute both.
os.environ |= {"LESION_CACHE": tempfile.mkdtemp(), "LESION_CACHE_SIZE": "1KB"}
atexit.register(shutil.rmtree, os.environ["LESION_CACHE"], ignore_errors=True)
settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    """Other people's data (the paper's files, public corpora), which the repository does not hold."""
    folder = Path(os.environ.get("LESION_SHARED") or Path(__file__).parents[2] / "shared")
    if not (folder / "corpora").is_dir():
        pytest.skip("there is no reference data in ../shared, and LESION_SHARED names none")
    return folder


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """A folder with the planted model and its corpora, and the answer."""
    from lesion.planted.model import Plan, write

    folder = tmp_path_factory.mktemp("planted")
    return folder, write(folder, Plan(critical=True), seed=0)


@pytest.fixture(scope="session")
def finished(planted, tmp_path_factory):
    """A whole run on the planted model. Tests that change it work on a copy."""
    from studies import planted_study

    import lesion

    study = planted_study(planted[0], controls={"shuffled": True})
    return lesion.run(study, out=tmp_path_factory.mktemp("finished") / "run", progress=False)


@pytest.fixture
def copied(finished, tmp_path):
    import lesion

    return lesion.load(shutil.copytree(finished.path, tmp_path / "copy"))


@pytest.fixture
def small(tmp_path):
    """The path of a study of a tiny model with random weights."""
    from architectures import save_tiny
    from studies import text_study

    save_tiny("qwen3_moe", tmp_path / "model")
    return text_study(tmp_path)
