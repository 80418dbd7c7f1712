"""The recipe of docs/trainers.md for one reference in another language, run as it is written there."""

import json
import re
import shlex

import pytest
from huggingface_hub import hf_hub_download
from runs import ROOT
from servers import Service

from capcritic.adapters import TrlReward

# Model-written. Each reference has a paraphrase that shares no word with it.
GERMAN = {
    "Ein Hund rennt über den Strand.": "Hunde laufen am Sandstrand",
    "Zwei Kinder spielen Fußball.": "Jungen kicken mit dem Ball",
    "Eine Frau fährt Fahrrad.": "Radfahrerin unterwegs",
    "Die Katze schläft auf dem Sofa.": "schlafendes Kätzchen, Couch",
    "Ein Mann kocht Suppe.": "der Koch bereitet Essen zu",
    "Das Flugzeug landet bei Regen.": "Landung einer Maschine im Unwetter",
}


@pytest.mark.system
def test_chrf_with_a_multilingual_hinge_ranks_what_cider_ties(tmp_path):
    section = (ROOT / "docs/trainers.md").read_text().partition("## One reference")[2]
    command, code = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:2]
    arguments = shlex.split(command.replace("\\\n", ""))[2:]
    try:
        hf_hub_download(arguments[-1].partition("=")[2], "config.json")
    except Exception as error:
        pytest.skip(f"the multilingual encoder cannot be downloaded: {error}")
    rows = (json.dumps({"image_id": number, "caption": text}) for number, text in enumerate(GERMAN))
    (tmp_path / "german.jsonl").write_text("\n".join(rows))

    right, images = list(GERMAN.values()), {"image_id": range(len(GERMAN))}
    with Service(tmp_path, *arguments) as service:
        assert "100% of the images have one reference" in service.log
        names = {"TrlReward": TrlReward}
        exec(code.replace("http://127.0.0.1:8000", service.url), names)
        assert TrlReward(service.url, end_token=False)(right, **images) == [0] * len(right)
        scores = names["reward"](right, **images), names["reward"](right[1:] + right[:1], **images)
    assert all(paraphrase > wrong for paraphrase, wrong in zip(*scores, strict=True))
