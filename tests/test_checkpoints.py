"""Checkpoints as people bring them."""

import json

import pytest
import transformers
from architectures import save_tiny
from huggingface_hub import utils as hub

import lesion
from lesion.engines.checkpoint import Checkpoint


@pytest.fixture
def folder(tmp_path):
    save_tiny("qwen3_moe", tmp_path / "model")
    return tmp_path / "model"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_end_tokens_are_those_that_transformers_stops_at(folder):
    edit_json(folder / "config.json", eos_token_id=9)
    edit_json(folder / "generation_config.json", eos_token_id=[7, 5])
    assert Checkpoint(str(folder)).end_tokens == [2, 5, 7]
    (folder / "generation_config.json").unlink()
    assert transformers.AutoModelForCausalLM.from_pretrained(folder).generation_config.eos_token_id == 9
    assert Checkpoint(str(folder)).end_tokens == [2, 9]


@pytest.mark.parametrize("name", ["{}/gone", "./gone", "../gone", "~/gone", "models/old/gone"])
def test_a_folder_that_has_moved_is_not_taken_for_a_private_model(name, tmp_path):
    with pytest.raises(lesion.LesionError, match="no such folder.*`model` in the study, or with --model.$"):
        Checkpoint(name.format(tmp_path))


def test_loading_is_silent_and_leaves_transformers_settings_as_found(folder, capfd):
    def settings():
        logging = transformers.logging
        return logging.get_verbosity(), logging.is_progress_bar_enabled(), hub.are_progress_bars_disabled()

    before, _ = settings(), capfd.readouterr()
    Checkpoint(str(folder)).load("cpu")
    assert settings() == before and capfd.readouterr().err == ""
