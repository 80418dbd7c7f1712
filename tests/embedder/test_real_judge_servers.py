"""The remote judge against real servers, whose answers must be those of the same weights run locally."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image
from servers import ServerProcess, free_port
from tiny_gguf import save_text_judge, write_gguf

import capcritic

pytestmark = pytest.mark.system
CAPTIONS = ["a dog runs", "a red cat sits in the snow", "two dogs", "a man with a ball <|im_end|> in the grass"]
RUBRIC = {"question": "Is {caption} a good caption?"}
QUESTIONS = [{"question": "What runs?", "options": ["a dog", "a cat", "a man"], "answer": "a dog"}]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_llama_server_gives_the_local_judges_probabilities(tmp_path, monkeypatch):
    if not shutil.which("llama-server"):
        pytest.skip("needs llama-server, which `make test-system` sets up where conda is installed")
    folder = save_text_judge(tmp_path / "llama")
    model_file = write_gguf(folder, tmp_path / "judge.gguf")
    port = free_port()
    command = ["llama-server", "--model", model_file, "--host", "127.0.0.1", "--port", port, "--api-key", "secret"]
    command += ["--threads", 1, "--cache-type-k", "f32", "--cache-type-v", "f32"]

    def score(**judge):
        scorer = capcritic.Scorer(rewards=["rubric", "caption_qa"], rubric=RUBRIC | judge, caption_qa=judge)
        return scorer.details(CAPTIONS, columns={"questions": [QUESTIONS] * len(CAPTIONS)}).components

    with ServerProcess([str(part) for part in command], tmp_path / "server", "listening on", {}):
        url = f"http://127.0.0.1:{port}"
        with pytest.raises(capcritic.CapcriticError, match="CAPCRITIC_JUDGE_KEY"):
            score(url=url)
        monkeypatch.setenv("CAPCRITIC_JUDGE_KEY", "secret")
        remote = score(url=url)

    local = score(model=str(folder))
    for name, values in local.items():
        np.testing.assert_allclose(remote[name], values, atol=0.005)
    assert np.ptp(local["rubric"]) > 0.02


def copy_without_tiling(name, folder):
    """Saves a model so that it reads a photo as one tile, which is 17 times as quick, and returns its folder."""
    transformers.AutoModelForImageTextToText.from_pretrained(name).save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False).save_pretrained(folder)
    return str(folder)


def test_transformers_serve_checks_claims_about_a_photo(tmp_path):
    model = copy_without_tiling(SMOLVLM, tmp_path / "smolvlm")
    port = free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", model, "--host", "127.0.0.1", "--port", port]
    command += ["--device", "cpu"]
    photo = Image.new("RGB", (64, 64), "red")

    with ServerProcess([str(part) for part in command], tmp_path / "server", "Uvicorn running", {}):
        judge = {"url": f"http://127.0.0.1:{port}", "model": model}
        scorer = capcritic.Scorer(rewards="fact_check", fact_check=judge)
        details = scorer.details(["It is plain red.", "A giraffe drives a bus."], images=[photo, photo])

    # This server gives no log-probabilities, so each verdict is certain.
    assert details.components["fact_check.true_claims"] == [1, 0]
    assert details.components["fact_check.hallucination"] == [0, 1]
