"""`plugin new --lang python`, built with the real componentize-py.

Compiling an interpreter takes a while, so three of the kinds are tested as one plugin.
"""

import subprocess

from servers import required

ALL_KINDS = """

from api import Acme
from formatter import Lines
from naming import ServiceFirst


@plugin("all")
@dataclass
class All(PromptSize, ServiceFirst, Lines, Acme):
    fail: bool = False

    def enrich(self, trace: Trace) -> None:
        super().enrich(trace)
        trace.root.attributes.update({"one": [1, 2.5], "two": (True,), "three": b"x"})
        child = trace.root.add_child("added", trace.root.start, trace.root.start + 10**9)
        child.add_event("event", child.end)["parent"] = child.parent.kind if child.parent else ""
        for tensor in (tensor for span in trace.spans for tensor in span.tensors):
            trace.root.attributes["nans"] = tensor.stats.nan_count if tensor.stats else -1
            trace.root.attributes["bytes"] = len(tensor.read())
        if self.fail:
            raise ValueError("on purpose")
"""


def run(folder, *command, status=0):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def test_every_kind_builds_with_types_and_hidden_values_are_named(tmp_path):
    spanloom, project = required("SPANLOOM"), tmp_path / "all"
    for kind in ("attributes", "naming", "formatter", "api"):
        name = "all" if kind == "attributes" else f"my-{kind}"
        hints = run(tmp_path, spanloom, "plugin", "new", name, f"--kind={kind}", "--lang=python")
        assert "spanloom plugin build" in hints
        if kind != "attributes":
            (project / f"{kind}.py").write_text((tmp_path / name / "plugin.py").read_text())
    with (project / "plugin.py").open("a") as source:
        source.write(ALL_KINDS)
    worlds = "include enricher; include namer; include formatter; include reader;"
    with (project / "sdk/wit/worlds.wit").open("a") as wit:
        wit.write(f"world all {{ {worlds} }}")
    manifest = project / "pyproject.toml"
    manifest.write_text(manifest.read_text().replace('"enricher"', '"all"'))
    wasm = run(project, spanloom, "plugin", "build").strip()
    assert "no issues" in run(project, "mypy")

    test = [spanloom, "plugin", "test", wasm, "--set=plugins.all.timeout=5s"]
    out = run(project, *test, "--set=plugins.all.config.long_from=1")
    for expected in ['prompt.size = "long"', "llm: chat ", "> 1.000 s 'added'", "one = [1.0, 2.5]"]:
        assert expected in out
    assert "hidden: a tensor's statistics; `plugins.all.content = true` shows it" in out
    assert "no grant" in out.splitlines()[-1] and "nans = -1" in out

    out = run(project, *test, "--set=plugins.all.content=true")
    assert "hidden" not in out and "nans = -1" not in out and "bytes = 0" not in out
    out = run(project, *test, "--set=plugins.all.config.fail=true", status=1)
    assert "ValueError: on purpose (line " in out

    recorded = tmp_path / "my-api/exchange.json"
    out = run(project, *test, recorded, '--set=plugins.all.request_fields=["/engine"]')
    assert 'request.model = "owl-2"' in out and "gen_ai.usage.output_tokens = 3" in out
