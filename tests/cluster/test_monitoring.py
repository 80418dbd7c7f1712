"""The dashboard in a real browser, and the Grafana board's queries in a real Prometheus, during a run."""

import json
import math
import shutil

import httpx
import pytest
from browser import browser_page
from runs import ROOT, metrics
from servers import wait_until
from stack import read_secret, running_stack

pytestmark = pytest.mark.slow
BOARD = json.loads((ROOT / "services/monitoring/grafana/dashboards/capcritic.json").read_text())


@pytest.fixture(scope="module")
def stack(scenes, text_encoder, judges, tmp_path_factory):
    """The learner has the compose file's own recipe, with small models."""
    hinge = f"--set hinge.encoder={text_encoder}"
    small = f"encoder.model=scratch model.hidden_size=24 xe.epochs=4 image_match.model={judges['image_match']['model']}"
    rl = " --set ".join([hinge, *small.split(), "rl.steps=1000000", "rl.validate_every=50"])
    with running_stack(tmp_path_factory.mktemp("stack"), scenes, rl, SERVE_ARGS=f"--rewards hinge {hinge}") as running:
        wait_until(lambda: "val_hinge" in str(metrics(running.folder / "runs" / "run-data")))
        yield running


def test_the_learner_trains_on_both_kinds_of_reward(stack):
    assert any({"reward_cider", "reward_hinge"} <= line.keys() for line in metrics(stack.folder / "runs" / "run-data"))


def test_prometheus_answers_every_query_of_the_board(stack):
    if not shutil.which("prometheus"):
        pytest.skip("needs prometheus")

    def values(query):
        found = httpx.get(f"{stack.url(9090)}/api/v1/query", params={"query": query}).json()["data"]["result"]
        return [value for each in found if math.isfinite(value := float(each["value"][1]))]

    queries = [target["expr"] for panel in BOARD["panels"] for target in panel["targets"]]
    wait_until(lambda: values('up{job="ray"}'), 60)
    for query in (*queries, "ray_node_cpu_utilization"):
        wait_until(lambda query=query: values(query) and (max(values(query)) > 0 or "queue" in query), 180)
    assert set(values("up")) == {1}
    health = httpx.get(
        f"{stack.url(8265)}/api/prometheus_health", headers={"Authorization": f"Bearer {read_secret(stack, 'ray')}"}
    )
    assert health.json()["result"] is True
    assert (stack.folder / "dashboards" / "default_grafana_dashboard.json").exists()


def test_a_browser_finds_our_actors_in_the_dashboard(stack):
    with browser_page(1400, 1000) as page:
        page.set_default_timeout(120_000)
        page.goto(f"{stack.url(8265)}/#/actors")
        page.get_by_label("Authentication Token").last.fill(read_secret(stack, "ray"))
        page.get_by_role("button", name="Submit").click()
        for name in ("reward-scorer-0", "reward-scorer-1", "embedding-server-0"):
            page.get_by_text(name, exact=True).first.wait_for()
        assert page.get_by_role("cell", name="RewardActor").count() == 4, "two for the run, and two for the endpoint"
