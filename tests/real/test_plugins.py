"""The tutorial and the example plugins, built as their readers would, on real traffic."""

import csv
import http.server
import json
import os
import re
import subprocess
import tomllib
import urllib.request
from pathlib import Path

import openai
import pytest
from servers import MODEL, counters, filed, free_port, mock, proxy, required

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples/plugins"
ADDRESS = "ada@example.com"


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """Runs a script with `spanloom` and a Rust that has the wasm target, and returns its stdout."""
    path = [Path(required("SPANLOOM")).parent, required("WASM_RUST_BIN"), os.environ["PATH"]]
    env = {**os.environ, "PATH": os.pathsep.join(map(str, path))}
    env["CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER"] = "cc"
    env.pop("CARGO_TARGET_DIR", None)

    def run(script, folder):
        ends_its_jobs = "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n"
        command = ["bash", "-ec", ends_its_jobs + script]
        done = subprocess.run(
            command, cwd=folder, env=env, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    assert ROOT not in folder.parents
    return folder


def chat(address, text, **options):
    client = openai.OpenAI(base_url=f"http://{address}/v1", api_key="dummy", max_retries=0)
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model=MODEL, messages=messages, max_tokens=4, **options)


def test_the_tutorial_ends_with_the_new_attribute(shell, outside, generator):
    page = (ROOT / "docs/plugin-tutorial.md").read_text()
    blocks = {
        kind: re.findall(rf"```{kind}\n(.*?)```", page, re.S) for kind in ("sh", "rust", "text")
    }
    script = "\n".join(blocks["sh"]).replace("http://127.0.0.1:8080", generator[0])
    out = shell(script.replace(":4400", f":{free_port()}"), outside)
    assert blocks["rust"][0] in (outside / "prompt-size/src/lib.rs").read_text()
    assert "test result: ok. 1 passed" in out and '+ attribute prompt.size = "short"' in out
    assert out.endswith(blocks["text"][0])


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("naming", f"\nllm: chat {MODEL} "), ("formatter", f" ms chat {MODEL}\n")],
)
def test_the_other_kinds_work_as_their_hints_say(shell, outside, kind, expected):
    hints = shell(f"spanloom plugin new my-{kind} --kind {kind}", outside).split("Next:")[1]
    # Sharing one build folder saves compiling the same dependencies again.
    (outside / "prompt-size/target").mkdir(parents=True, exist_ok=True)
    (outside / f"my-{kind}/target").symlink_to(outside / "prompt-size/target")
    out = shell(hints, outside)
    assert "test result: ok. 1 passed" in out and expected in out


class Acme(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        meter = {"meter": {"read": 12, "wrote": 3}}
        events = [{"answer": "The"}, {"answer": " Elbe."}, meter]
        stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        self.send_response(200)
        self.send_header(
            "content-type", "text/event-stream" if asked["stream"] else "application/json"
        )
        self.end_headers()
        self.wfile.write(
            (stream if asked["stream"] else json.dumps({"answer": "Elbe", **meter})).encode()
        )


def test_the_guide_adds_an_api(shell, outside, tmp_path):
    page = (ROOT / "docs/adding-an-api.md").read_text()
    blocks = {
        kind: re.findall(rf"```{kind}\n(.*?)```", page, re.S)
        for kind in ("sh", "rust", "toml", "text")
    }
    out = shell("\n".join(blocks["sh"]), outside)
    folder = outside / "acme"
    assert len(blocks["rust"][0].splitlines()) < 40
    assert blocks["rust"][0] in (folder / "src/lib.rs").read_text()
    assert blocks["toml"][0] == (folder / "spanloom.toml").read_text()
    assert set(blocks["text"][0].splitlines()) <= set(out.splitlines()), out

    flags = [
        f"--config={folder}/spanloom.toml",
        "--admin=0",
        f"--output=otlp-json={tmp_path}/spans",
    ]
    with mock(Acme) as upstream, proxy(upstream, tmp_path, *flags) as (address, server):
        for stream in (False, True):
            body = json.dumps({"engine": "owl-2", "question": "A river?", "stream": stream})
            urllib.request.urlopen(f"http://{address}/v1/ask", body.encode()).read()
        metric = "gen_ai_server_time_to_first_token_seconds_count"
        server.wait_for("a first token is measured", lambda: counters(server)[metric] == 1)
    whole, streamed = (span["attributes"] for span in filed(tmp_path / "spans"))
    assert whole["gen_ai.usage.cost"] == streamed["gen_ai.usage.cost"] == pytest.approx(48e-6)
    assert "gen_ai.response.time_to_first_chunk" in streamed.keys() - whole.keys()


def test_cost_and_the_example_formatter(shell, generator, tmp_path):
    # `cost` is built in, and these are the settings that it had as an example.
    config = EXAMPLES.parents[1] / "tests/fixtures/cost-example.toml"
    built = shell("spanloom plugin build", EXAMPLES / "csv").strip()
    flags = [f"--plugin={built}", f"--config={config}"]
    flags += [f"--output=otlp-json={tmp_path}/spans", f"--output=spans-csv={tmp_path}/spans.csv"]
    with proxy(generator[0], tmp_path, *flags) as (address, _):
        usage = chat(address, "Hello", extra_headers={"X-User-Id": "u-7"}).usage

    (span,) = filed(tmp_path / "spans")
    settings = tomllib.loads(config.read_text())
    price = settings["plugins"]["cost"]["config"]["prices"][MODEL]
    cached = usage.prompt_tokens_details.cached_tokens
    cost = (usage.prompt_tokens - cached) * price["input"] + cached * price["cached_input"]
    cost += usage.completion_tokens * price["output"]
    assert span["attributes"]["gen_ai.usage.cost"] == pytest.approx(cost / 1e6)
    assert span["attributes"]["user.id"] == "u-7"
    (row,) = csv.DictReader((tmp_path / "spans.csv").read_text().splitlines())
    assert (row["trace_id"], row["span"]) == (span["traceId"], f"chat {MODEL}")


def test_a_plugin_in_javascript(shell, generator, tmp_path):
    folder = EXAMPLES / "prompt-class"
    shell(re.search(r"jco componentize .*", (folder / "prompt-class.js").read_text())[0], folder)
    flags = [
        f"--config={folder}/spanloom.toml",
        "--admin=0",
        f"--output=otlp-json={tmp_path}/spans",
    ]
    with proxy(generator[0], tmp_path, *flags) as (address, server):
        chat(address, "Hello")
        chat(address, "Hello " * 50)
        metrics = server.logged(r"admin routes are on (\S+)") + "/metrics"
        sample = b'prompt_requests_total{prompt_class="long"} 1\n'
        server.wait_for("it is measured", lambda: sample in urllib.request.urlopen(metrics).read())
    classes = [span["attributes"]["prompt.class"] for span in filed(tmp_path / "spans")]
    assert classes == ["short", "long"]


@pytest.fixture(scope="module")
def redact(shell):
    source = (EXAMPLES / "redact/redact.py").read_text()
    shell(re.search(r"componentize-py -d .*", source)[0], EXAMPLES / "redact")
    return f"--config={EXAMPLES}/redact/spanloom.toml"


def everything(upstream, folder, flags, prompts):
    """The spans that are exported, and all that any output or the log got."""
    outputs = [f"--output={kind}={folder}/{kind}" for kind in ("otlp-json", "waterfall", "triton")]
    settings = ["outputs.otlp-json.facts=true", "plugins.waterfall.config.attributes=true"]
    with proxy(upstream, folder, *flags, *outputs, *(f"--set={s}" for s in settings)) as (
        address,
        _,
    ):
        for prompt in prompts:
            assert chat(address, prompt, stop=[ADDRESS], extra_body={"model": ADDRESS}).usage
    return filed(folder / "otlp-json"), "".join(path.read_text() for path in folder.iterdir())


def test_what_redact_removes_reaches_no_output(redact, generator, tmp_path):
    (span,), written = everything(generator[0], tmp_path, [redact], [f"Write to\n{ADDRESS} today"])
    assert ADDRESS not in written
    attributes = span["attributes"]
    masked = "Write to\n[redacted] today"
    assert json.loads(attributes["gen_ai.input.messages"])[0]["parts"][0]["content"] == masked
    assert json.loads(attributes["spanloom.fact.llm.request.messages"])[0]["text"] == masked
    assert span["name"] == "chat [redacted]"


def test_nor_when_its_grant_is_forgotten(redact, generator, tmp_path):
    flags = [redact, "--set=plugins.redact.content=false"]
    (span,), written = everything(generator[0], tmp_path, flags, [ADDRESS])
    assert ADDRESS not in written and "gen_ai.input.messages" not in span["attributes"]


def test_nor_while_it_is_failing_or_paused(redact, generator, tmp_path):
    # This pattern takes for ever on a long run of one letter.
    flags = [redact, "--set=plugins.redact.config.patterns=['(z+)+y', 'ada@']"]
    flags.append("--set=plugins.redact.timeout=300ms")
    prompts = ["fine"] + [f"{'z' * 60} {ADDRESS}"] * 8
    spans, written = everything(generator[0], tmp_path, flags, prompts)
    assert len(spans) == 1 and ADDRESS not in written
    assert "the trace is withheld, and it is paused" in written
    assert "8 traces were dropped before the outputs (withheld)" in written


def test_a_python_plugin_has_no_files_sockets_or_environment(shell, tmp_path):
    (tmp_path / "curious.py").write_text("""
import os, random, socket, time
from wit_world import exports
from wit_world.exports.plugin import Description

class Plugin(exports.Plugin):
    def describe(self): return Description("curious", "1", ["inference."])
    def configure(self, text): pass

class Enrichment(exports.Enrichment):
    def enrich(self, trace, edits):
        time.sleep(0.01)
        year = time.gmtime().tm_year
        print("year", year, "random", len(os.urandom(8)), "path", os.getenv("PATH"))
        for name, attempt in [("files", lambda: os.listdir("/")), ("sockets", socket.socket)]:
            try:
                attempt()
            except OSError:
                print("no", name)
        time.sleep(60)
""")
    build = f"componentize-py -q -d {ROOT}/wit -w enricher componentize curious -o curious.wasm"
    out = shell(
        f"{build}\nspanloom plugin test curious.wasm --set plugins.curious.timeout=2s || true",
        tmp_path,
    )
    assert re.search(
        r"info: year 20\d\d random 8 path None\n  info: no files\n  info: no sockets\n", out
    )
    assert "failed: it ran past its `timeout`" in out
