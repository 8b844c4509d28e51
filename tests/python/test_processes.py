"""Forks, workers, exits, signals and the GIL."""

import json
import signal
from pathlib import Path

import pytest
from servers import filed

PROBE = Path(__file__).parents[1] / "fixtures/probe.wasm"
FROM_OUTSIDE = "os.system('kill $PPID'); "


def all_spans(folder):
    return [span for path in folder.glob("spans*") for span in filed(path)]


def test_children_forked_under_load_record_by_themselves_and_nothing_comes_twice(run, tmp_path):
    program = """
        import os, sys, threading, spanloom
        settings = {"metrics.enabled": True}
        host = spanloom.Host(outputs={"otlp-json": "spans.jsonl"}, settings=settings)
        done = threading.Event()

        def load():
            while not done.wait(0.0005):
                host.request("load").llm_request(model="m")

        thread = threading.Thread(target=load)
        thread.start()
        with host.request("open at the fork") as inherited:
            for _ in range(20):
                if os.fork() == 0:
                    inherited.set_attribute("in child", True)
                    inherited.child("child").end()
                    inherited.end()
                    if os.fork() == 0:
                        host.request("grandchild", new_trace=True).end()
                    else:
                        assert os.wait()[1] == 0
                    os._exit(0 if host.flush() and host.stats()["sampled"] == 1 else 1)
                assert os.wait()[1] == 0
        if os.fork() == 0:
            sys.exit()
        assert os.wait()[1] == 0
        done.set()
        thread.join()
    """
    run(program)
    spans = all_spans(tmp_path)
    names = [span["name"] for span in spans]
    assert [names.count(name) for name in ("open at the fork", "child", "grandchild")] == [
        1,
        20,
        20,
    ]
    assert len({span["spanId"] for span in spans}) == len(spans)
    parent = spans[names.index("open at the fork")]
    assert {span["parentSpanId"] for span in spans if span["name"] == "child"} == {parent["spanId"]}
    assert "in child" not in parent["attributes"]
    resources = [
        json.loads(path.read_text().splitlines()[0])["resourceSpans"][0]["resource"]
        for path in tmp_path.glob("spans*")
    ]
    assert len(set(map(str, resources))) == len(resources) == 41


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_stages_join_across_a_worker_that_never_flushes(run, tmp_path, method):
    program = f"""
        import multiprocessing, threading, spanloom
        host = spanloom.Host(outputs={{"otlp-json": "spans.jsonl"}})

        def work(context):
            threading.Timer(0.3, after_the_return, [context]).start()

        def after_the_return(context):
            spanloom.label_thread("worker", tp=1)
            with host.request("worker", parent=context) as span:
                span.stage("gpu_forward", module="diffusion", level=2).end()

        if __name__ == "__main__":
            with host.request("request") as span:
                span.stage("scheduler_dispatch", module="diffusion").end()
                processes = multiprocessing.get_context("{method}")
                worker = processes.Process(target=work, args=[span.handoff()])
                worker.start()
                worker.join()
    """
    run(program)
    spans = {span["name"]: span for span in all_spans(tmp_path)}
    assert spans["worker"]["parentSpanId"] == spans["request"]["spanId"]
    assert spans["gpu_forward"]["links"][0]["spanId"] == spans["scheduler_dispatch"]["spanId"]
    assert spans["gpu_forward"]["attributes"]["thread.rank.tp"] == "1"
    assert len(filed(tmp_path / "spans.jsonl")) == 2


def test_traces_leave_while_another_thread_holds_the_gil(run):
    program = """
        import ctypes, os, spanloom
        host = spanloom.Host(outputs={"otlp-json": "spans"}, settings={"sampling.level": "tensors"})
        span = host.request("r")
        span.tensor("t", bytes(8))
        # A call through PyDLL keeps the GIL.
        wait = ctypes.PyDLL(None).system
        span.end()
        assert wait(b"for i in $(seq 600); do [ -s spans ] && exit 0; sleep 0.1; done; exit 1") == 0
    """
    run(program)


def test_ctrl_c_ends_a_wait_and_the_log_says_why_it_waited(run):
    program = """
        import logging, os, signal, socket, threading, spanloom
        logging.basicConfig()
        # A background job inherits SIGINT as ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        silent = socket.create_server(("127.0.0.1", 0))
        host = spanloom.Host(outputs={"otlp-http": f"http://127.0.0.1:{silent.getsockname()[1]}"})
        host.request("r").end()
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        host.flush(1e6)
    """
    stderr = run(program, status=-signal.SIGINT).stderr
    assert "KeyboardInterrupt" in stderr and "WARNING:spanloom:1 traces had not reached" in stderr


@pytest.mark.parametrize("order", ["enable(); host = start()", "host = start(); enable()"])
def test_a_plugins_trap_is_no_crash_and_a_crash_is_still_reported(run, order):
    program = f"""
        import ctypes, resource, spanloom
        from faulthandler import enable
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        start = lambda: spanloom.Host(outputs={{"otlp-json": "spans"}}, plugins=["{PROBE}"])
        {order}
        host.request("r").llm_request(model="panic")
        host.flush()
        print(host.stats()["plugins"]["probe"]["failures"], flush=True)
        ctypes.string_at(0)
    """
    done = run(program, status=-signal.SIGSEGV)
    assert done.stdout == "1\n" and done.stderr.count("Fatal Python error") == 1


def test_a_million_requests_leave_memory_flat(run):
    program = """
        import os, spanloom
        # The first requests fill a ring of recent traces that is this small.
        settings = {"sampling.rate": 50, "recent.max_size": "256KiB"}
        host = spanloom.Host(outputs={"otlp-json": os.devnull}, settings=settings)

        def resident_after(requests):
            for number in range(requests):
                with host.request("r", attributes={"number": number}) as span:
                    span.llm_request(model="m")
                if number % 5000 == 0:
                    host.flush()
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        print(-resident_after(50_000) + resident_after(1_000_000))
    """
    assert int(run(program).stdout) < 4 << 20


def test_the_log_stays_out_of_a_daemons_own_files(run):
    program = """
        import os, spanloom
        host = spanloom.Host(outputs={"otlp-json": "spans"})
        if os.fork() == 0:
            os.closerange(3, 256)
            files = [open(f"own{number}", "w") for number in range(40)]
            host.request("r").set_attribute("a", object())
            os._exit(0 if host.flush() else 1)
        assert os.wait()[1] == 0
        assert not any(os.path.getsize(f"own{number}") for number in range(40))
    """
    run(program)


def test_a_panic_never_reaches_the_program(run):
    done = run("""
        import spanloom

        host = spanloom.Host()
        # PyO3 makes this class at its first error, and turns an instance of it back into a panic.
        host.request("first").set_attributes(7)
        [Panic] = [kind for kind in BaseException.__subclasses__() if "Panic" in kind.__name__]

        class Panics:
            def items(self):
                raise Panic("a bug")

            __bool__ = __index__ = items

        with host.request("lost", new_trace=Panics()):
            pass
        with host.request("kept", attributes=Panics()) as span:
            span.set_attributes(Panics())
            span.llm_usage(input_tokens=Panics())
            span.stage("staged", level=Panics()).end()
        try:
            host.update_trace_settings(rate=Panics())
        except spanloom.Error as error:
            print(error)
    """)
    assert all(text in done.stdout for text in ("kept", "staged", "the host met a bug"))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_that_terminates_its_workers_loses_no_span(run, tmp_path, method):
    program = f"""
        import multiprocessing, spanloom
        host = spanloom.Host(outputs={{"otlp-json": "spans.jsonl"}})

        def work(number):
            host.request("work").end()

        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(2) as pool:
                pool.map(work, range(40))
            host.request("main").end()
    """
    run(program)
    assert len(all_spans(tmp_path)) == 41


@pytest.mark.parametrize(
    "then",
    [
        FROM_OUTSIDE + "ctypes.PyDLL(None).sleep(60)",
        FROM_OUTSIDE,
        "os.kill(os.getpid(), 15); os._exit(0)",
    ],
)
def test_sigterm_flushes_and_kills_even_while_native_code_holds_the_gil(run, tmp_path, then):
    program = f"""
        import ctypes, os, signal, spanloom
        host = spanloom.Host(outputs={{"otlp-json": "spans.jsonl"}})
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        request = host.request("open")
        request.child("ended").end()
        {then}
    """
    run(program, status=-signal.SIGTERM)
    assert sorted(span["name"] for span in all_spans(tmp_path)) == ["ended", "open"]


@pytest.mark.parametrize("order", [("handle", "start"), ("start", "handle")])
def test_a_programs_own_handler_of_sigterm_is_left_alone(run, tmp_path, order):
    program = f"""
        import os, signal, spanloom
        start = lambda: spanloom.Host(outputs={{"otlp-json": "spans.jsonl"}})
        handle = lambda: signal.signal(signal.SIGTERM, lambda *_: print("handled"))
        host = {{step: globals()[step]() for step in {order}}}["start"]
        os.kill(os.getpid(), signal.SIGTERM)
        host.request("after").end()
    """
    assert run(program).stdout == "handled\n"
    assert len(all_spans(tmp_path)) == 1
