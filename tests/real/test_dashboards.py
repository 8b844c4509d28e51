"""The alert rules and the dashboard of deploy/, with the real Prometheus."""

import json
import math
import re
import subprocess
from pathlib import Path

import openai
import pytest
from servers import MODEL, admin_address, prometheus, proxy, required, wait_for

DEPLOY = Path(__file__).parents[2] / "deploy"
ALERTS = (DEPLOY / "prometheus/alerts.yaml").read_text()


def promtool(*arguments):
    command = [f"{required('PROMETHEUS_BIN')}/promtool", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_scrape_job_is_valid(tmp_path):
    # Debian builds Prometheus without its discovery of pods.
    discovery = "kubernetes_sd_configs:\n      - role: pod"
    config = (DEPLOY / "prometheus/prometheus.yaml").read_text()
    assert discovery in config
    (tmp_path / "prometheus.yaml").write_text(config.replace(discovery, "static_configs: []"))
    (tmp_path / "alerts.yaml").write_text(ALERTS)
    promtool("check", "config", tmp_path / "prometheus.yaml")


def test_the_rules_pass_their_tests_and_each_alert_has_one():
    tests = Path(__file__).parent / "alerts_test.yaml"
    promtool("test", "rules", tests)
    tested = re.findall(r"alertname: (\w+)", tests.read_text())
    assert sorted(tested) == sorted(re.findall(r"alert: (\w+)", ALERTS))


def dashboard_queries():
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    return [text.replace("$__rate_interval", "1m").replace("$model", ".*") for text in queries]


def test_every_query_has_data_and_a_bad_request_is_no_failure(generator, tmp_path):
    flags = ["--admin=0", "--output=usage=/dev/null"]
    flags += [f"--set=plugins.cost.config.prices.{MODEL}={{input=1.0,output=1.0}}"]
    with proxy(generator[0], tmp_path, *flags) as (address, server):
        api = openai.OpenAI(base_url=f"http://{address}/v1", api_key="none", max_retries=0)
        create, messages = api.chat.completions.create, [{"role": "user", "content": "Count."}]

        def has_data(query, text):
            list(create(model=MODEL, messages=messages, max_tokens=3, stream=True))
            with pytest.raises(openai.BadRequestError):
                create(model=MODEL, messages="no list")
            return any(not math.isnan(value) for _, value in query(text))

        with prometheus(admin_address(server), tmp_path) as query:
            assert len(dashboard_queries()) > 15
            for text in dashboard_queries():
                wait_for(text, lambda: has_data(query, text))  # noqa: B023
            for metric in re.findall(r"\b(?:spanloom|gen_ai_server)_\w+(?=[\[{ ])", ALERTS):
                assert query(metric), metric

            failures = re.search(r"expr: \|\n(.*?)\n +- record", ALERTS, re.S)[1]
            assert query(failures) == []
            # llama.cpp has no embeddings here, and says so with a 501.
            wait_for("a failure", lambda: refused(api) and query(failures))


def refused(api):
    with pytest.raises(openai.InternalServerError):
        api.embeddings.create(model=MODEL, input="a river")
    return True
