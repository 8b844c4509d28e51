"""The usage log, the metrics and `spanloom usage` agree with what the upstream itself counted."""

import csv
import hashlib
import http.client
import io
import json
import os
import random
import re
import signal
import statistics
import subprocess
import urllib.request
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from envoy_server import configuration, envoy, ext_proc
from servers import MODEL, PATIENCE, counters, mock, ollama, proxy, required

ROOT = Path(__file__).parents[2]
CHAT = "/v1/chat/completions"
KEYS = {team: f"sk-{team}-0123456789abcdefghij" for team in ("search", "support")}
KINDS = ("whole", "asked", "plain", "leaves_at_finish", "cancelled")
PRICE = {"input": 2.0, "output": 10.0}
CANCELLED_AFTER = 4


def event(**members):
    return f"data: {json.dumps(members)}\n\n".encode()


class Upstream(BaseHTTPRequestHandler):
    """Speaks as OpenAI does, with a token for three bytes, and notes what it would bill."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        kind, tokens = self.headers["x-kind"], body["max_tokens"]
        usage = {"prompt_tokens": 12 + len(body["messages"][0]["content"]) // 3}
        usage["completion_tokens"] = CANCELLED_AFTER if kind == "cancelled" else tokens
        self.billed.append((self.headers["x-team"], kind, *usage.values()))
        self.send_response(200)
        if kind == "whole":
            message = {"message": {"content": "word" * tokens}, "finish_reason": "stop"}
            whole = json.dumps({"choices": [message], "usage": usage}).encode()
            self.send_header("content-length", str(len(whole)))
            self.end_headers()
            return self.wfile.write(whole)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        self.close_connection = True
        with suppress(OSError):
            self.send(event(choices=[{"delta": {"content": "word"}}]) * usage["completion_tokens"])
            if kind == "cancelled":
                return self.rfile.read()
            self.send(event(choices=[{"delta": {}, "finish_reason": "stop"}]))
            if body.get("stream_options", {}).get("include_usage"):
                self.send(event(choices=[], usage=usage))
            self.send(b"data: [DONE]\n\n")
            self.send(b"")

    def end_headers(self):
        self.send_header("connection", "close")
        super().end_headers()

    def send(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


@contextmanager
def counting_upstream():
    billed = []
    with mock(type("Counting", (Upstream,), {"billed": billed})) as url:
        yield url, billed


def call(address, seed, kind=None):
    draw = random.Random(seed)
    team, kind = draw.choice(list(KEYS)), kind or draw.choice(KINDS)
    body = {"model": "m", "max_tokens": draw.randint(5, 30), "stream": kind != "whole"}
    body["messages"] = [{"role": "user", "content": "x" * draw.randint(50, 3000)}]
    if kind == "asked":
        body["stream_options"] = {"include_usage": True}
    headers = {"authorization": f"Bearer {KEYS[team]}", "x-team": team, "x-kind": kind}
    if flags := draw.choice(["", "00", "01"]):
        headers["traceparent"] = f"00-{draw.randrange(1, 50):032x}-{seed + 1:016x}-{flags}"
    connection = http.client.HTTPConnection(address, timeout=PATIENCE)
    connection.request("POST", CHAT, json.dumps(body), headers)
    with connection.getresponse() as response:
        assert response.status == 200
        if kind == "cancelled":
            [response.readline() for _ in range(2 * CANCELLED_AFTER)]
        elif kind == "leaves_at_finish":
            next(line for line in response if b"finish_reason" in line)
        else:
            assert (b"usage" in response.read()) == (kind != "plain")
    connection.close()


def totals(*arguments):
    command = [required("SPANLOOM"), "usage", "--csv", *arguments]
    return list(csv.DictReader(io.StringIO(subprocess.check_output(command, text=True))))


def settings(folder):
    hashes = {hashlib.sha256(key.encode()).hexdigest()[:16]: team for team, key in KEYS.items()}
    teams = "\n".join(f'"{digest}" = "{team}"' for digest, team in hashes.items())
    (folder / "spanloom.toml").write_text(f"""
        sampling = {{ rate = 100, keep.errors = true }}
        queue.workers = 2
        outputs.usage.target = "usage.jsonl"
        outputs.otlp-json.target = "spans.jsonl"
        plugins.cost.config.prices.m = {{ input = {PRICE["input"]}, output = {PRICE["output"]} }}
        plugins.attributes.config.copy."tenant.id" = "key-hash"
        [plugins.attributes.config.map."tenant.id"]
        {teams}
    """)
    return f"--config={folder}/spanloom.toml"


@contextmanager
def through_proxy(upstream, folder):
    with proxy(upstream, folder, settings(folder), "--admin=0") as started:
        yield started


@contextmanager
def through_envoy(upstream, folder):
    # The example's first filter may time out on a busy machine, and that counts as a loss.
    with (
        ext_proc(folder, settings(folder)) as (processor, server),
        envoy(configuration(upstream, processor, "observability"), folder) as address,
    ):
        yield address, server


@pytest.mark.parametrize("gateway", [through_proxy, through_envoy])
def test_thousands_of_mixed_requests_with_a_reload_and_a_restart(gateway, tmp_path):
    def measured(server, count):
        def find():
            found = counters(server)
            return found if found["gen_ai_server_request_duration_seconds_count"] >= count else None

        return server.wait_for(f"{count} requests are measured", find)

    metrics = Counter()
    with counting_upstream() as (upstream, billed), ThreadPoolExecutor(4) as clients:
        for start in (0, 2000):
            with gateway(upstream, tmp_path) as (address, server):
                # The first plain stream shows the proxy that this model must be asked.
                call(address, start, "plain")
                measured(server, 1)
                calls = clients.map(
                    lambda seed: call(address, seed), range(start + 1, start + 1500)
                )
                [next(calls) for _ in range(700)]
                with (tmp_path / "spanloom.toml").open("a") as config:
                    config.write('0000000000000000 = "new"\n')
                server.process.send_signal(signal.SIGHUP)
                list(calls)
                server.logged("(reloaded)")
                metrics.update(measured(server, 1500))
            assert "WARN" not in server.log()

    rows = {row["tenant.id"]: row for row in totals(tmp_path / "usage.jsonl", "--by=tenant.id")}
    lines = [json.loads(line) for line in (tmp_path / "usage.jsonl").read_text().splitlines()]
    unmeasured = (
        {"cancelled"} if gateway is through_proxy else {"cancelled", "plain", "leaves_at_finish"}
    )
    expected = defaultdict(Counter)
    for number, (team, kind, read, written) in enumerate(billed):
        lead = "estimated_" if kind in unmeasured or number % 1500 == 0 else ""
        cost = (read * PRICE["input"] + written * PRICE["output"]) / 1e6
        amounts = {"input_tokens": read, "output_tokens": written, "cost": cost}
        expected[team].update({lead + key: amount for key, amount in amounts.items()}, requests=1)

    assert rows.keys() == expected.keys() and len(lines) == len(billed) == 3000
    for team, amounts in expected.items():
        for key, amount in amounts.items():
            tolerance = 0.01 if key.startswith("estimated_") else 1e-9
            assert float(rows[team][key]) == pytest.approx(amount, rel=tolerance), (team, key)

    def metric(name, label=""):
        return sum(
            count for key, count in metrics.items() if key.startswith(name + "{") and label in key
        )

    assert metrics["requests_unmeasured"] == 0
    assert metrics["gen_ai_server_request_duration_seconds_count"] == 3000
    for key, found in {
        "input_tokens": metric("gen_ai_client_token_usage_sum", '"input"'),
        "output_tokens": metric("gen_ai_client_token_usage_sum", '"output"'),
        "cost": metrics["gen_ai_usage_cost"],
        "estimated_input_tokens": metric("gen_ai_estimated_tokens", '"input"'),
        "estimated_output_tokens": metric("gen_ai_estimated_tokens", '"output"'),
        "estimated_cost": metrics["gen_ai_estimated_cost"],
    }.items():
        assert found == pytest.approx(sum(line.get(key, 0) for line in lines), rel=1e-9), key
        assert found == pytest.approx(sum(float(row[key]) for row in rows.values()), rel=1e-6), key


def test_the_guide_ends_in_a_table_by_team(tmp_path):
    guide = (ROOT / "docs/usage.md").read_text().split("\n## The log")[0]
    blocks = {
        kind: re.findall(rf"```{kind}\n(.*?)```", guide, re.S) for kind in ("sh", "toml", "text")
    }
    fingerprint, _, table = blocks["sh"]
    env = os.environ | {"KEY": KEYS["support"]}
    env["PATH"] = f"{Path(required('SPANLOOM')).parent}:{env['PATH']}"

    def shell(command):
        return subprocess.check_output(command, shell=True, cwd=tmp_path, env=env, text=True)

    config = blocks["toml"][0].replace("3f9a1c0d5e7b2a46", shell(fingerprint).strip())
    (tmp_path / "spanloom.toml").write_text(config.replace("my-model", "m"))
    with (
        counting_upstream() as (upstream, billed),
        proxy(upstream, tmp_path, f"--config={tmp_path}/spanloom.toml") as (address, _),
    ):
        [call(address, seed) for seed in range(30)]
    heading, *rows = shell(re.sub(r" --since.*", "", table)).splitlines()
    assert heading.split() == blocks["text"][0].splitlines()[0].split()
    support = next(row.split() for row in rows if row.startswith("support"))
    assert int(support[2]) == sum(team == "support" for team, *_ in billed)


class WithoutUsage(BaseHTTPRequestHandler):
    """Passes a real server's streams on, and keeps their usage for itself if a header says so."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        body["stream_options"] = {"include_usage": True}
        request = urllib.request.Request(self.real + CHAT, json.dumps(body).encode())
        request.add_header("content-type", "application/json")
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        with urllib.request.urlopen(request, timeout=PATIENCE) as response:
            for line in response:
                if self.headers["x-hide"] == "True" and line.startswith(b"data: {"):
                    members = json.loads(line[6:])
                    members.pop("timings", None)
                    if usage := members.pop("usage", None):
                        self.hidden.append(usage)
                    line = event(**members)[:-1]
                self.wfile.write(line)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("server", "has_code"), [("llama.cpp", False), ("llama.cpp", True), ("ollama", True)]
)
def test_estimates_are_near_a_real_tokenizers_counts(server, has_code, request, tmp_path):
    """Run with -s to see the figures that the manual gives."""
    draw, hidden = random.Random(1), []
    texts = [" ".join((ROOT / "LICENSE").read_text().split())] * 2
    texts.append((ROOT / "tests/fixtures/program.rs").read_text() if has_code else texts[0])
    with ExitStack() as stack:
        real = (
            stack.enter_context(ollama(tmp_path))
            if server == "ollama"
            else request.getfixturevalue("generator")[0]
        )
        relay = stack.enter_context(
            mock(type("Relay", (WithoutUsage,), {"real": real, "hidden": hidden}))
        )
        flags = [f"--output=usage={tmp_path}/usage", "--set=proxy.ask_for_usage=false"]
        address, _ = stack.enter_context(proxy(relay, tmp_path, *flags))
        for number in range(36):
            text, length = texts[number % 3], draw.randint(40, 900)
            start = draw.randrange(len(text) - length)
            body = {
                "model": MODEL,
                "stream": True,
                "max_tokens": draw.randint(4, 16),
                "temperature": 0,
            }
            body["messages"] = [{"role": "user", "content": text[start : start + length]}]
            headers = {"x-hide": str(number >= 12)}
            urllib.request.urlopen(
                urllib.request.Request(
                    f"http://{address}{CHAT}", json.dumps(body).encode(), headers
                )
            ).read()

    lines = [json.loads(line) for line in (tmp_path / "usage").read_text().splitlines()][12:]
    for ours, theirs in [("input", "prompt"), ("output", "completion")]:
        pairs = [
            (line[f"estimated_{ours}_tokens"], usage[f"{theirs}_tokens"])
            for line, usage in zip(lines, hidden, strict=True)
        ]
        errors = [abs(estimate / true - 1) for estimate, true in pairs]
        total = sum(estimate for estimate, _ in pairs) / sum(true for _, true in pairs) - 1
        median = statistics.median(errors)
        print(f"{server} {ours}: sum {total:+.1%}, median {median:.1%}, worst {max(errors):.1%}")
        # One ratio cannot fit both prose and code, whose tokens are half as long.
        assert abs(total) < 0.15 and median < (0.2 if has_code else 0.15)
