"""`docker compose up` with no variables, on a busy machine, and the manual's commands for a running cluster."""

import json
import math
import os
import re
import subprocess
import sys

import httpx
import pytest
from browser import browser_page
from docker_stack import MANUAL
from runs import ROOT, metrics, record

pytestmark = pytest.mark.docker
BOARD = json.loads((ROOT / "services/monitoring/grafana/dashboards/capcritic.json").read_text())
LONG_LIVED_SERVICES = {"ray-head", "scorer", "embedder", "endpoint", "learner", "redis", "prometheus", "grafana"}


@pytest.fixture(scope="module")
def started(stack):
    """The stack, which came up while other processes kept every core busy. This gives its containers at that time."""
    stack.configure()
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())]
    try:
        stack.documented("docker compose up")
        services = LONG_LIVED_SERVICES.intersection(stack.shell("docker compose config --services").split())
        stack.wait_until_healthy(*services)
        return stack.containers()
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


@pytest.fixture(scope="module")
def in_rl(started, stack):
    stack.wait_until(lambda: stack.rl_step("run") > 0)


@pytest.fixture(scope="module")
def finished(started, stack):
    stack.wait_for_learner()


def test_every_service_comes_up_at_the_first_try_on_a_busy_machine(started):
    assert len(started) >= 9
    assert {container["Name"] for container in started if container["RestartCount"]} == set()


def test_a_browser_finds_the_actors_in_the_dashboard(started, stack):
    token = stack.documented("docker compose exec ray-head capcritic token")
    with browser_page(1400, 1000) as page:
        page.set_default_timeout(300_000)
        page.goto(f"{stack.url(8265)}/#/actors")
        page.get_by_label("Authentication Token").last.fill(token)
        page.get_by_role("button", name="Submit").click()
        for name in ("reward-scorer-0", "reward-scorer-1", "embedding-server-0"):
            page.get_by_text(name, exact=True).first.wait_for()
        page.screenshot(path=stack.folder / "dashboard.png")
        assert page.get_by_role("cell", name="RewardActor").count() >= 2


def test_nothing_answers_without_its_secret(started, stack):
    for url in (f"{stack.url(8265)}/logical/actors", f"{stack.url(8000)}/v1/info"):
        assert httpx.get(url, timeout=120).status_code == 401
    assert "NOAUTH" in stack.shell("docker compose exec -T redis redis-cli ping || true")


def test_prometheus_answers_every_query_of_grafanas_board(in_rl, stack):
    def values(query):
        answer = httpx.get(f"{stack.url(9090)}/api/v1/query", params={"query": query}, timeout=120).json()
        numbers = [float(series["value"][1]) for series in answer["data"]["result"]]
        return [number for number in numbers if math.isfinite(number)]

    def has_data(query):
        # The learner's metrics end with its run, so this looks back in time.
        numbers = values(f"max_over_time(({query})[30m:10s])")
        return any(numbers) or (numbers and "queue_depth" in query)

    queries = [target["expr"] for panel in BOARD["panels"] for target in panel["targets"]]
    for query in (*queries, "ray_node_cpu_utilization"):
        stack.wait_until(lambda query=query: has_data(query))
    stack.wait_until(lambda: set(values("up")) == {1})

    headers = {"Authorization": f"Bearer {stack.secret('ray')}"}
    health = httpx.get(f"{stack.url(8265)}/api/prometheus_health", headers=headers, timeout=120)
    assert health.json()["result"] is True
    assert "default_grafana_dashboard.json" in stack.shell("docker compose exec -T ray-head ls /dashboards")


def test_the_documented_curl_scores_against_the_runs_captions(in_rl, stack):
    commands = re.search(r"^export CAPCRITIC_API_KEY=.*?\n(?=```)", MANUAL, re.MULTILINE | re.DOTALL)[0]
    (item,) = json.loads(stack.documented(commands))["items"]
    assert item["rewards"] == pytest.approx([3.2508179585851438])


def test_the_run_trains_on_both_rewards_and_can_be_copied_out(finished, stack):
    stack.documented("docker compose cp learner:/runs .")
    run = stack.folder / "runs" / "run"
    assert any({"reward_cider", "reward_hinge"} <= row.keys() for row in metrics(run))
    assert record(run)["results"]
    assert "Finds its photo" in (run / "report.html").read_text()

    best_cider = {"xe": 0, "rl": 0}
    for row in metrics(run):
        best_cider[row["stage"]] = max(best_cider[row["stage"]], row.get("val_cider", 0))
    assert best_cider["rl"] > best_cider["xe"] > 1
