"""Real instrumentations of the `openai` client, and an output that may have no content."""

import os
import subprocess
from pathlib import Path

import pytest
from servers import PATIENCE, filed, llama, required, running

CLIENT = Path(__file__).with_name("instrumented_client.py")
SETTINGS = """
outputs.whole = { kind = "otlp-json", target = "whole" }
outputs.vendor = { kind = "otlp-json", target = "vendor", content = false, facts = true }
"""


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    with llama(folder, "--embeddings", "--pooling", "mean") as (url, _):
        yield url


def call_through_collect(settings, client):
    command = [required("SPANLOOM"), "collect", "--http=0", f"--config={settings}"]
    with running(command, settings.with_name("collect.log")) as server:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": server.logged(r" on (http://\S+)\n")}
        subprocess.run(client, env=os.environ | env, check=True, timeout=PATIENCE)


def call_under_run(settings, client):
    env = {"PYTHONPATH": required("SPANLOOM_PACKAGE")}
    command = [client[0], "-m", "spanloom", "run", f"--config={settings}", "--", *client]
    subprocess.run(command, env=os.environ | env, check=True, timeout=PATIENCE)


@pytest.mark.parametrize("provider", ["sdk", "spanloom"])
@pytest.mark.parametrize("instrumentation", ["openinference", "openllmetry"])
def test_a_canary_prompt_reaches_only_the_output_with_content(
    tmp_path, generator, embedder, instrumentation, provider
):
    settings = tmp_path / "spanloom.toml"
    settings.write_text(SETTINGS)
    call = call_through_collect if provider == "sdk" else call_under_run
    python = required("DIFFUSERS_PYTHON")
    call(settings, [python, CLIENT, instrumentation, provider, generator[0], embedder])

    whole, vendor = filed(tmp_path / "whole"), filed(tmp_path / "vendor")
    assert len(whole) == len(vendor) == 4
    assert all("canary" in str(span) for span in whole[:3])
    assert "canary" not in (tmp_path / "vendor").read_text()
    assert "dummy-mcp-credential" not in (tmp_path / "whole").read_text()
    for span in vendor[:3]:
        values = span["attributes"]
        assert values.get("llm.token_count.prompt") or values.get("gen_ai.usage.input_tokens")
        assert any("model" in key for key in values)
        assert "doubleValue" not in str(values), "a vector is content"
