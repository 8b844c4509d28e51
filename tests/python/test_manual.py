"""The manual's Python runs, given the names that its text speaks of."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
GIVEN = """
import fastapi, generate, numpy, spanloom.asgi, spanloom.diffusers, spanloom.otel, torch
from opentelemetry import trace

headers, logits, app = {}, numpy.ones(4), fastapi.FastAPI()
pipeline, run_model = generate.tiny_pipeline(), lambda: logits
model = torch.nn.Linear(2, 2)
host = spanloom.Host(outputs={"waterfall": "-"}, settings={"sampling.level": "timestamps,tensors"})
span = host.request("given")
"""
PAGES = [*sorted((ROOT / "docs").glob("*.md")), ROOT / "README.md"]
# The real-server suite runs this page's snippet, with boto3.
PAGES.remove(ROOT / "docs/apis.md")
SNIPPETS = [s for page in PAGES for s in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)]


def no_collector(snippet):
    """Otherwise it would export to whatever has OTLP's port on this machine."""
    return snippet.replace('"otlp-grpc": "http://127.0.0.1:4317"', '"usage": "-"')


def test_every_snippet_runs_without_a_warning(run):
    assert len(SNIPPETS) >= 5
    assert "spanloom" not in run(GIVEN + "".join(map(no_collector, SNIPPETS))).stderr
