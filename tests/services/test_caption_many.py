"""`capcritic caption` on a real folder: its outputs, resuming, chat models, servers, best of N, and Ray."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from filelock import FileLock
from judge_server import JudgeServer, completion
from PIL import Image
from runs import invoke, start
from tiny_chat import plain_chat_model, plain_inputs, save_chat_model
from transformers import AutoTokenizer

import capcritic
from capcritic.common.errors import CapcriticError
from capcritic.common.readers.examples import read_examples
from capcritic.services.captioning.results import PhotoCaption
from capcritic.services.captioning.table_file import TableFile, table_file

AWKWARD_CAPTIONS = ["a dog", 'two lines,\r\n"quoted"', "", "caf\u00e9 \u2028 \u72ac", "=SUM(A1)"]


@pytest.fixture
def photos(scenes, tmp_path):
    folder = tmp_path / "photos"
    folder.mkdir()
    for photo in sorted(scenes.parent.glob("*.png"))[:6]:
        shutil.copy(photo, folder)
    return folder


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"), "llava")


@pytest.fixture
def server():
    """Answers every call for a caption with one, two or three words, in turn."""
    with JudgeServer() as running:

        def answer(handler):
            reply = completion(f" caption{' word' * (len(running.requests) % 3)} ")
            reply["choices"][0]["finish_reason"] = "stop"
            handler.reply(200, reply)

        running.fault = answer
        yield running


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize("name", ["captions.jsonl", "out/CAPTIONS.CSV"])
def test_a_table_has_the_models_captions_and_train_can_read_it(finished_run, photos, tmp_path, name):
    invoke("caption", finished_run, photos, "--out", tmp_path / name, "--batch-size=4")
    paths = sorted(photos.iterdir())
    expected = capcritic.load_captioner(finished_run).caption(paths)
    examples = read_examples(tmp_path / name)
    assert {example.path.resolve(): example.captions for example in examples} == {
        path: (caption,) for path, caption in zip(paths, expected, strict=True)
    }


@pytest.mark.parametrize("name", ["captions.jsonl", "captions.csv"])
def test_a_write_that_is_cut_at_any_byte_resumes_with_each_photo_once(tmp_path, name, monkeypatch):
    names = ["a.jpg", "-b.jpg", 'c,"d".jpg', os.fsdecode(b"\xff.jpg"), "e.jpg"]
    paths = [str(tmp_path / name) for name in names]
    captions = {path: PhotoCaption(path, text, False, 0.5) for path, text in zip(paths, AWKWARD_CAPTIONS, strict=True)}
    out = tmp_path / name
    append = TableFile._append

    def finish():
        with table_file(out, {}, is_scored=True) as table:
            remaining = table.remaining(paths)
            for batch in (remaining[:2], remaining[2:]):
                table.write([captions[path] for path in batch])
        return out.read_bytes()

    def append_until_the_disk_is_full(table, content):
        room = disk_bytes - (out.stat().st_size if out.exists() else 0)
        append(table, content[:room])
        if room < len(content):
            raise ZeroDivisionError

    whole = finish()
    for disk_bytes in range(0, len(whole), 3):
        out.unlink()
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(TableFile, "_append", append_until_the_disk_is_full)
            finish()
        assert finish() == whole, disk_bytes


@pytest.mark.parametrize(
    ("name", "edit", "can_go_on"),
    [
        ("captions.csv", lambda content: content.replace(b"\r\n", b"\r"), True),
        ("captions.csv", lambda content: content + b"d.jpg,my own caption,\r\n", True),
        ("captions.csv", lambda content: b"\xef\xbb\xbf" + content.rstrip() + b",checked", True),
        ("captions.csv", lambda content: content.replace(b",", b";"), False),
        ("captions.csv", lambda content: content + b'd.jpg,"unclosed', False),
        ("captions.jsonl", lambda content: content.replace(b"a dog", b'a "STOP" sign').rstrip(), False),
    ],
)
def test_no_edit_is_ever_removed(tmp_path, name, edit, can_go_on):
    paths = [str(tmp_path / photo) for photo in ("a.jpg", "b.jpg")]

    def caption(photos):
        with table_file(tmp_path / name, {}, is_scored=False) as table:
            remaining = table.remaining(photos)
            table.write([PhotoCaption(path, "a dog", False) for path in remaining])
        return remaining

    caption(paths[:1])
    edited = edit((tmp_path / name).read_bytes())
    (tmp_path / name).write_bytes(edited)
    if can_go_on:
        assert (caption(paths), caption(paths)) == (paths[1:], [])
    else:
        with pytest.raises(CapcriticError, match=r"Cannot go on with .*: line \d"):
            caption(paths)
    assert (tmp_path / name).read_bytes().startswith(edited)


def test_a_formula_stays_text_in_a_csv_file(tmp_path):
    with table_file(tmp_path / "captions.csv", {}, is_scored=False) as table:
        table.write([PhotoCaption(str(tmp_path / "=1+1.jpg"), "=SUM(A1)", True)])
    rows = list(csv.reader((tmp_path / "captions.csv").read_text().splitlines()))
    assert rows == [["image", "caption", "cut_off"], ["./=1+1.jpg", "'=SUM(A1)", "True"]]


def test_a_persons_edits_are_kept_and_only_new_photos_are_captioned(server, photos, tmp_path, monkeypatch):
    out = tmp_path / "captions.jsonl"
    invoke("caption", server.url, photos, "--out", out)
    edited = out.read_text().replace('"caption": "caption', '"caption": "mended').rstrip("\n")
    out.write_text(edited)
    shutil.copy(photos / "scene-0000.png", photos / "new.png")

    monkeypatch.chdir(photos)
    invoke("caption", server.url, ".", "new.png", "--out", "../captions.jsonl")
    assert out.read_text().startswith(edited + "\n")
    assert [row["image"] for row in read_rows(out)[6:]] == ["photos/new.png"]
    assert len(server.requests) == 7


def test_a_file_from_anyone_else_or_another_command_is_left_alone(server, photos, tmp_path):
    out = tmp_path / "captions.jsonl"
    out.write_text('{"image": "photos/scene-0000.png", "caption": "mine"}\n')
    with pytest.raises(CapcriticError, match="capcritic did not write it"):
        invoke("caption", server.url, photos, "--out", out)
    assert read_rows(out)[0]["caption"] == "mine"

    out.unlink()
    invoke("caption", server.url, photos, "--out", out)
    written = out.read_bytes()
    with pytest.raises(CapcriticError, match="prompt: was None, and is now 'Other'"):
        invoke("caption", server.url, photos, "--out", out, "--prompt=Other")
    server.models = [{"id": "other"}]
    with pytest.raises(CapcriticError, match="captioner: was 'judge', and is now 'other'"):
        invoke("caption", server.url, photos, "--out", out)
    server.models = [{"id": "judge"}]
    with pytest.raises(CapcriticError, match="no password") as refusal:
        invoke("caption", server.url.replace("//", "//me:secret@"), photos, "--out", out)
    assert "secret" not in str(refusal.value)
    with FileLock(tmp_path / ".captions.jsonl.lock"), pytest.raises(CapcriticError, match="Another process"):
        invoke("caption", server.url, photos, "--out", out)

    out.write_bytes(b"a note\n" + written)
    with pytest.raises(CapcriticError, match="line 1 is not a JSON object"):
        invoke("caption", server.url, photos, "--out", out)
    assert out.read_bytes() == b"a note\n" + written


def test_a_killed_job_resumes_with_nothing_lost_or_done_twice_and_needs_no_torch(server, photos, tmp_path):
    out = tmp_path / "captions.jsonl"
    arguments = ["caption", server.url, str(photos), "--out", str(out), "--batch-size=2"]
    answer = server.fault
    server.fault = lambda handler: answer(handler) if len(server.requests) <= 4 else handler.trickle()

    code = "import sys; sys.modules['torch'] = None; from capcritic.services.cli.main import main; main()"
    with start([sys.executable, "-c", code, *arguments]) as process:
        while len(server.requests) < 6:
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.05)
        process.send_signal(signal.SIGKILL)
    before = read_rows(out)
    assert len(before) == 4

    server.fault = answer
    invoke(*arguments)
    assert read_rows(out)[:4] == before
    assert [row["image"] for row in read_rows(out)] == [f"photos/scene-000{number}.png" for number in range(6)]
    assert len(server.requests) == 8


def test_sidecars_mark_a_cut_off_caption_and_replace_nothing(finished_run, photos):
    (photos / "scene-0000.txt").write_text("mine")
    invoke("caption", finished_run, photos, "--sidecar=TXT", "--max-length=1")
    invoke("caption", finished_run, photos, "--sidecar=.json", "--max-length=1")
    assert (photos / "scene-0000.txt").read_text() == "mine"
    record = json.loads((photos / "scene-0001.json").read_text())
    assert record["cut_off"]
    assert (photos / "scene-0001.txt").read_text() == f"{record['caption']}\u2026\n"

    shutil.copy(photos / "scene-0001.png", photos / "scene-0001.webp")
    with pytest.raises(CapcriticError, match="would both get"):
        invoke("caption", finished_run, photos, "--sidecar=caption")
    assert not list(photos.glob("*.caption"))

    (photos / "scene-0001.webp").write_text("a camera's raw file")
    with pytest.raises(CapcriticError, match="1 of 7 images could not be read"):
        invoke("caption", finished_run, photos, "--sidecar=caption")
    assert len(list(photos.glob("*.caption"))) == 6


def test_a_transformers_model_writes_what_generate_does_for_the_prompt(chat_model, photos, tmp_path):
    invoke("caption", chat_model, photos, "--prompt=a dog", "--max-length=6", "--out", tmp_path / "captions.jsonl")
    model = plain_chat_model(chat_model)
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    banned = [token for token in tokenizer.all_special_ids if token != tokenizer.eos_token_id]

    for row in read_rows(tmp_path / "captions.jsonl"):
        inputs = plain_inputs(chat_model, Image.open(tmp_path / row["image"]), "a dog")
        options = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 6, "suppress_tokens": banned}
        with torch.no_grad():
            tokens = model.generate(**inputs, **options, min_new_tokens=1)[0, inputs["input_ids"].shape[1] :].tolist()
        assert row["caption"] == tokenizer.decode(tokens, skip_special_tokens=True).strip()
        assert row["cut_off"] == (tokens[-1] != tokenizer.eos_token_id)


def test_a_mistyped_run_is_not_taken_for_a_hub_model(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CapcriticError, match="photos/mien does not exist"):
        invoke("caption", "photos/mien", photos)


def test_a_server_gets_the_prompt_and_its_key_and_a_refused_photo_stops_no_other(server, photos, monkeypatch, capsys):
    monkeypatch.setenv("CAPCRITIC_CAPTIONER_KEY", "secret")

    def answer(handler):
        if len(server.requests) == 2:
            return handler.reply(400, {"error": "No, secret"})
        return handler.reply(200, completion("First line.\nSecond"))

    server.fault = answer
    with pytest.raises(CapcriticError, match="1 of 6 images could not be captioned"):
        invoke("caption", server.url, photos, "--prompt=Describe it.", "--max-length=77", "--batch-size=1")

    request = server.requests[0]
    assert (request["model"], request["max_tokens"], request["temperature"]) == ("judge", 77, 0)
    assert request["messages"][0]["content"][1]["text"] == "Describe it."
    assert server.headers_seen[-1]["Authorization"] == "Bearer secret"
    printed = capsys.readouterr()
    assert [line.split("\t")[1] for line in printed.out.splitlines()] == ["First line. Second"] * 5
    assert "scene-0001.png: The captioner at" in printed.err
    assert "5 of 6 captions were cut off" in printed.err
    assert "secret" not in printed.err


def test_best_of_keeps_the_sample_with_the_highest_reward(server, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wordy.py").write_text("def count(captions):\n    return [len(text.split()) for text in captions]\n")
    invoke("caption", server.url, photos, "--best-of=3", "--reward=wordy:count=2", "--batch-size=1", "--out=best.jsonl")
    rows = read_rows(tmp_path / "best.jsonl")
    assert {(row["caption"], row["score"]) for row in rows} == {("caption word word", 6)}
    assert {request["temperature"] for request in server.requests} == {0.7}


def test_a_photos_samples_do_not_depend_on_its_batch(finished_run, photos, judges, capsys):
    def best_of(count, *flags):
        reward = ["--reward=image_match", f"--set=image_match.model={judges['image_match']['model']}"]
        invoke("caption", finished_run, photos, "--json", f"--best-of={count}", "--temperature=1", *reward, *flags)
        return [row["caption"] for row in json.loads(capsys.readouterr().out)]

    assert best_of(4) == best_of(4, "--batch-size=1") != best_of(4, "--seed=1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out=captions.json"], "use --json"),
        (["--out=a.csv", "--json"], "only one of"),
        (["--sidecar=png"], "--sidecar is one of"),
        (["--prompt=Hello"], "takes no prompt"),
        (["--best-of=2", "--reward=cider"], "needs more than the photo"),
        (["--temperature=1"], "is for the samples"),
        (["--workers=2"], "needs --ray"),
        (["--max-length=100000"], "max_length must be"),
    ],
)
def test_options_that_cannot_work_are_refused(finished_run, photos, flags, message):
    with pytest.raises(CapcriticError, match=message):
        invoke("caption", finished_run, photos, *flags)


@pytest.mark.system
def test_ray_workers_write_the_same_captions(finished_run, photos, tmp_path):
    (photos / "broken.png").write_text("no photo")
    command = [sys.executable, "-m", "capcritic", "caption", finished_run, "photos", "--batch-size=2"]
    for name, flags in {"alone": [], "ray": ["--ray=local", "--workers=2"]}.items():
        done = subprocess.run([*command, f"--out={name}.jsonl", *flags], cwd=tmp_path, capture_output=True, text=True)
        assert "broken.png: not an image" in done.stderr
        assert done.stderr.endswith("1 of 7 images could not be read.\n")
    assert "Captioning on 2 worker(s)" in done.stderr
    assert "core_worker" not in done.stderr
    assert sorted(read_rows(tmp_path / "ray.jsonl"), key=str) == read_rows(tmp_path / "alone.jsonl")
