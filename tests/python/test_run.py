"""`spanloom run`: one host for an engine's processes. `tests/sglang` has a real engine."""

import json
import os
import pty
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import httpx
import pytest
from servers import PATIENCE, filed, free_port, mock, wait_for

RUN = [sys.executable, "-m", "spanloom", "run"]
TO_FILE = [*RUN, "--output=otlp-json=spans"]
# A front end, and a worker that it sends each request's context to.
ENGINE = """
import multiprocessing, os, signal, sys, time
from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider

os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = "grpc://127.0.0.1:1"
trace.set_tracer_provider(TracerProvider(resource=Resource.create({"service.name": "engine"})))
tracer = trace.get_tracer("engine")
USAGE = {"gen_ai.usage.prompt_tokens": 4, "gen_ai.request.id": "chatcmpl-1"}

def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)

def work(pipe):
    while True:
        headers, code = pipe.recv()
        with tracer.start_as_current_span("worker", propagate.extract(headers)) as span:
            tracer.start_span("step").end()
            exec(code)
        pipe.send(None)

def request(code="", **attributes):
    with tracer.start_as_current_span("llm_request", attributes=USAGE | attributes):
        propagate.inject(headers := {})
        ours.send((headers, code))
        ours.recv()

if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("spawn").Process(target=work, args=[theirs], daemon=True)
    worker.start()
    theirs.close()
    for line in sys.stdin:
        exec(line)
        print("done", flush=True)
"""


@contextmanager
def engine(folder, *flags):
    """Yields a function that runs a line in the front end, and the launcher."""
    (folder / "engine.py").write_text(ENGINE)
    command = [*TO_FILE, *flags, "--", sys.executable, "engine.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, **pipes) as launcher:

        def do(line):
            print(line, file=launcher.stdin, flush=True)
            assert launcher.stdout.readline() == "done\n"

        do("pass")
        yield do, launcher
    assert launcher.returncode == 0


def traces(folder):
    """The spans of each line of the one file."""
    [path] = folder.glob("spans*")
    by_id = {}
    for span in filed(path):
        by_id.setdefault(span["traceId"], []).append(span)
    assert len(by_id) == len(path.read_text().splitlines())
    return list(by_id.values())


def host_of(launcher):
    children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    [host] = [pid for pid in children if "engine-host" in Path(f"/proc/{pid}/cmdline").read_text()]
    return int(host)


def services(folder):
    lines = map(json.loads, (folder / "spans").read_text().splitlines())
    pairs = [
        p for line in lines for r in line["resourceSpans"] for p in r["resource"]["attributes"]
    ]
    return {pair["value"]["stringValue"] for pair in pairs if pair["key"] == "service.name"}


def test_a_request_is_one_trace_with_one_metrics_page_and_one_settings_api(tmp_path):
    admin = f"http://127.0.0.1:{free_port()}"
    tensor = "import numpy; span.own.tensor('x', numpy.array([1, numpy.nan], 'f'))"
    with engine(tmp_path, f"--admin={admin[7:]}", "--output=tensors=tensors.tar") as (do, _):
        do(f"request({tensor!r} + '; time.sleep(1.5)')")
        wait_for("it is released while the engine runs", (tmp_path / "spans").read_text)
        assert "gen_ai_client_token_usage_sum{" in httpx.get(f"{admin}/metrics").text

        update = {"trace_level": ["TIMESTAMPS", "TENSORS"], "trace_count": "2"}
        httpx.post(f"{admin}/v2/trace/setting", json=update).raise_for_status()
        is_told = "'tensors' in trace.get_tracer_provider().host.trace_settings()['level']"
        wait = f"wait_until(lambda: {is_told})"
        do(wait)
        do(f"request({wait + chr(10) + tensor!r})")
        do(f"for _ in range(5): request({tensor!r})")

    first, _, third = traces(tmp_path)
    assert [span["name"] for span in first] == ["chat", "worker", "step"]
    assert not first[1]["events"] and "spanloom.partial" not in first[0]["attributes"]
    assert third[0]["attributes"]["tensor.first_non_finite.span"] == "worker"
    assert b"\x00\x00\x80\x3f\x00\x00\xc0\x7f" in (tmp_path / "tensors.tar").read_bytes()
    assert services(tmp_path) == {"engine"}


def test_keep_rules_usage_content_and_the_users_name_hold(tmp_path):
    flags = ["--set=sampling.rate=0", "--set=sampling.keep.first_token_slower_than=1s"]
    flags += ["--set=resource.service.name=mine", "--set=outputs.otlp-json.content=false"]
    with engine(tmp_path, *flags, "--output=usage=usage") as (do, _):
        for seconds in (0.5, 2.0):
            do(f"request(note='canary', **{{'gen_ai.latency.time_to_first_token': {seconds}}})")
    [[root, _, _]] = traces(tmp_path)
    assert root["attributes"]["spanloom.sampling.reason"] == "first_token_slower_than"
    assert "canary" not in (tmp_path / "spans").read_text() and services(tmp_path) == {"mine"}
    assert (tmp_path / "usage").read_text().count('"input_tokens":4') == 2


def test_a_worker_that_hangs_and_is_killed_loses_nothing_that_it_had_finished(tmp_path):
    hang = "[tracer.start_span('step').end() for _ in range(50)]; import ctypes; "
    hang += "ctypes.PyDLL(None).sleep(2); os.kill(os.getpid(), 9)"
    with engine(tmp_path) as (do, _):
        do(f"import contextlib; exec('with contextlib.suppress(EOFError): request(%r)' % {hang!r})")
    [[root, *steps]] = traces(tmp_path)
    assert (len(steps), root["attributes"]["spanloom.partial"]) == (51, "shutdown")


def test_forked_workers_have_ids_of_their_own(run, tmp_path):
    program = """
        import multiprocessing
        from opentelemetry import trace

        def work(_):
            trace.get_tracer("t").start_span("work").end()

        work(0)
        with multiprocessing.get_context("fork").Pool(3, maxtasksperchild=1) as pool:
            pool.map(work, range(9))
    """
    run(program, *TO_FILE, "--")
    assert [len(spans) for spans in traces(tmp_path)] == [1] * 10


@pytest.mark.parametrize("method", ["force_flush", "shutdown"])
def test_flushing_the_engines_own_provider_flushes_ours(run, tmp_path, method):
    program = f"""
        import os
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        trace.set_tracer_provider(own := TracerProvider())
        own.get_tracer("t").start_span("the SDK's").end()
        trace.get_tracer("t").start_span("last").end()
        own.{method}()
        os._exit(0)
    """
    run(program, *TO_FILE, "--")
    assert [span["name"] for span in filed(tmp_path / "spans")] == ["last"]


def test_a_long_answer_loses_no_span(tmp_path):
    steps = "[tracer.start_span('step', attributes={'n': 'x' * 300}).end() for _ in range(30000)]"
    with engine(tmp_path, "--output=usage=usage") as (do, _):
        do(f"request({steps!r})")
    assert len({span["spanId"] for span in filed(tmp_path / "spans")}) == 30003
    assert (tmp_path / "usage").read_text().count("\n") == 1


def test_every_call_of_a_long_run_in_a_worker_is_billed_to_the_front_ends_tenant(tmp_path):
    call = {"gen_ai.operation.name": "embeddings", "gen_ai.usage.input_tokens": 1}
    calls = f"for _ in range(400): tracer.start_span('call', attributes={call} | NOTES).end()"
    calls = f"time.sleep(0.5); NOTES = {{'notes': 'x' * 50000}}\n{calls}; time.sleep(0.002)"
    with engine(tmp_path, "--output=usage=usage") as (do, _):
        do(f"request({calls!r}, **{{'tenant.id': 'search'}})")
    lines = map(json.loads, (tmp_path / "usage").read_text().splitlines())
    assert [line.get("tenant.id") for line in lines] == ["search"] * 401
    assert (tmp_path / "spans").read_text().count("\n") > 1


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
def test_a_host_that_is_stuck_or_dead_holds_nothing_up(tmp_path, fault):
    with engine(tmp_path) as (do, launcher):
        do("request()")
        host = host_of(launcher)
        os.kill(host, fault)
        do("for _ in range(3000): request(text='x' * 1000)")
    wait_for("the host is gone", lambda: not Path(f"/proc/{host}/cwd").exists())


def test_the_variables_are_read_once_by_the_launcher(tmp_path, monkeypatch):
    seen = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            seen.append((self.path, self.headers["x-key"]))
            self.send_response(200)
            self.end_headers()

    (tmp_path / "engine.py").write_text(ENGINE)
    with mock(Collector) as url:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-key=k")
        command = [*RUN, "--", sys.executable, "engine.py"]
        subprocess.run(command, cwd=tmp_path, input=b"request()", check=True, timeout=PATIENCE)
    assert seen == [("/v1/traces", "k")]


COUNTS_SIGNALS = textwrap.dedent("""
    import os, signal, sys, time
    got = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, lambda number, _: got.append(number))
    print("ready", os.isatty(0), flush=True)
    while not got:
        time.sleep(0.01)
    time.sleep(0.5)
    sys.exit(10 * len(got) + (got[0] == int(sys.argv[1])))
""")


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_reaches_the_engine_once(tmp_path, send, number):
    command = [*TO_FILE, "--", sys.executable, "-c", COUNTS_SIGNALS, str(int(number))]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, process_group=0) as job:
        job.stdout.readline()
        send(job.pid, number)
    assert job.returncode == 11


def test_the_engine_has_the_terminal_and_its_ctrl_c(tmp_path):
    launcher, terminal = pty.fork()
    if launcher == 0:
        os.chdir(tmp_path)
        os.execv(sys.executable, [*TO_FILE, "--", sys.executable, "-c", COUNTS_SIGNALS, "2"])
    shown = b""
    while b"ready True" not in shown:
        shown += os.read(terminal, 1000)
    os.write(terminal, b"\x03")
    assert os.waitstatus_to_exitcode(os.waitpid(launcher, 0)[1]) == 11


def test_the_exit_status_is_the_engines(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(long := tmp_path / ("x" * 120)))
    long.mkdir()
    span = "from opentelemetry import trace; trace.get_tracer('t').start_span('last').end()\n"
    for end, status in [("exit(3)", 3), ("import os; os.kill(os.getpid(), 15)", -15)]:
        run(span + end, *TO_FILE, "--", status=status)
        assert len(filed(tmp_path / "spans")) == 1 and not list(long.iterdir())
    run("import os; os.kill(os.getpid(), 9)", *TO_FILE, "--", status=-9)
    assert "cannot run absent" in run("", *TO_FILE, "--", "absent", status=1).stderr
    assert "sampling.rat" in run("", *RUN, "--set=sampling.rat=1", "--", status=1).stderr


def test_an_engine_dies_with_a_launcher_that_is_killed_and_the_host_finishes(tmp_path):
    program = "from opentelemetry import trace; import os, time\n"
    program += (
        "trace.get_tracer('t').start_span('s').end(); trace.get_tracer_provider().force_flush()\n"
    )
    program += "print(os.getpid(), flush=True); time.sleep(600)"
    command = [*TO_FILE, "--", sys.executable, "-c", program]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        launcher.kill()
        # The engine and the host have the pipe too.
        launcher.stdout.read()
    assert len(filed(tmp_path / "spans")) == 1


def test_run_comes_before_an_engines_own_provider_in_every_process(run, tmp_path):
    (tmp_path / "tensorrt_llm/llmapi").mkdir(parents=True)
    (tmp_path / "tensorrt_llm/llmapi/tracing.py").write_text(
        "tracers = []\n"
        "set_global_otlp_tracer = tracers.append\n"
        "def global_otlp_tracer(): return tracers[0]\n"
        "def is_tracing_enabled(): return bool(tracers)\n"
    )
    program = """
        import multiprocessing, subprocess, sys
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from tensorrt_llm.llmapi import tracing

        def serve(id):
            trace.set_tracer_provider(TracerProvider())
            trace.get_tracer_provider().add_span_processor(object())
            attributes = {"gen_ai.request.id": id, "gen_ai.usage.prompt_tokens": 4}
            trace.get_tracer("engine").start_span("llm_request", attributes=attributes).end()

        if __name__ == "__main__":
            serve("chatcmpl-1")
            tracing.init_tracer("llm", "grpc://unused").start_span("tensorrt").end()
            worker = multiprocessing.get_context("spawn").Process(target=serve, args=["cmpl-2"])
            worker.start()
            worker.join()
            python = lambda code: subprocess.run([sys.executable, "-c", code], check=True)
            python("import sys; assert 'spanloom' not in sys.modules")
            python("import opentelemetry.trace")
    """
    run(program, *RUN, "--output=otlp-json=spans.jsonl", "--set=plugins.genai.config.model=m", "--")
    names = sorted(span["name"] for span in filed(tmp_path / "spans.jsonl"))
    assert names == ["chat m", "tensorrt", "text_completion m"]


def test_an_sglang_whose_hooks_have_moved_gives_one_warning_and_runs_untouched(run, tmp_path):
    utils = tmp_path / "sglang/multimodal_gen/runtime/utils"
    utils.mkdir(parents=True)
    (utils.parents[1] / "__init__.py").touch()
    (utils.parents[2] / "__init__.py").touch()
    (utils / "perf_logger.py").write_text("from contextlib import nullcontext as Profiler")
    (utils / "trace_wrapper.py").write_text("trace_req = trace_slice = str.upper")
    program = """
        import subprocess, sys
        from sglang.multimodal_gen.runtime.utils import perf_logger, trace_wrapper
        assert trace_wrapper.trace_slice("a") == "A"
        if len(sys.argv) == 1:
            subprocess.run([sys.executable, "program.py", "worker"], check=True)
    """
    [warning] = run(program, *TO_FILE, "--").stderr.splitlines()
    assert "diffusion stages are not traced" in warning
