"""The openai-agents SDK and the mcp package, through the proxy, to llama.cpp and an MCP server."""

import asyncio
import subprocess
import sys
import time
from pathlib import Path

import agents
import mcp
import openai
import pytest
from servers import MODEL, filed, free_port, proxy, required, running

RULES = " ".join(f"Rule {number}: answer briefly and politely." for number in range(20))
CITY = "Canary-on-Sea"
TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def converse(upstream, folder, instructions):
    """The spans of an agent's three turns."""
    agents.set_tracing_disabled(True)
    outputs = [f"--output=otlp-json={folder}/spans", f"--output=usage={folder}/usage"]
    price = f"--set=plugins.cost.config.prices.{MODEL}={{input=2.0,cached_input=0.5,output=0.0}}"

    async def run(address):
        client = openai.AsyncOpenAI(base_url=f"http://{address}/v1", api_key="dummy")
        agent = agents.Agent(
            name="clerk",
            instructions=lambda _context, _agent: instructions(),
            model=agents.OpenAIChatCompletionsModel(MODEL, client),
            model_settings=agents.ModelSettings(max_tokens=4, temperature=0),
        )
        items = []
        for question in ["What is 2 plus 2?", "And 3 plus 3?", "And 4 plus 4?"]:
            result = await agents.Runner.run(agent, [*items, {"role": "user", "content": question}])
            items = result.to_input_list()

    with proxy(upstream, folder, price, *outputs) as (address, _):
        asyncio.run(run(address))
    return sorted(filed(folder / "spans"), key=lambda span: span["startTimeUnixNano"])


def test_an_agent_with_the_time_in_its_system_prompt_is_told_so(generator, tmp_path):
    spans = converse(generator[0], tmp_path, lambda: f"It is {time.time()}. {RULES}")
    turns = [span["attributes"] for span in spans]
    assert [turn.get("prompt_cache.miss_reason") for turn in turns] == [
        None,
        *["system_changed"] * 2,
    ]
    for before, turn in zip(turns, turns[1:], strict=False):
        missed = int(before["gen_ai.usage.input_tokens"]) - int(
            turn["gen_ai.usage.cache_read.input_tokens"]
        )
        assert int(turn["prompt_cache.missed_tokens"]) == missed > 150
        assert turn["prompt_cache.changed"] == "/messages/0"
        assert turn["prompt_cache.missed_cost"] == pytest.approx(missed * 1.5e-6)


def test_an_agent_without_it_is_one_conversation_and_is_told_nothing(generator, tmp_path):
    spans = converse(generator[0], tmp_path, lambda: RULES)
    turns = [span["attributes"] for span in spans]
    assert [key for turn in turns for key in turn if key.startswith("prompt_cache.")] == []
    assert [turn["conversation.turn"] for turn in turns] == ["1", "2", "3"]
    assert not any("gen_ai.conversation.id" in turn for turn in turns)
    assert [span["links"][0]["spanId"] for span in spans[1:]] == [
        span["spanId"] for span in spans[:2]
    ]

    command = [required("SPANLOOM"), "usage", tmp_path / "usage", "--by=conversation", "--csv"]
    [_, row] = subprocess.check_output(command, text=True).splitlines()
    assert row.split(",")[:2] == [turns[0]["conversation.id"], "3"]


@pytest.mark.parametrize(("mode", "version"), [("legacy", "2025-11-25"), ("auto", "2026-07-28")])
def test_mcp_calls_have_their_method_tool_outcome_and_parent(tmp_path, mode, version):
    async def run(address):
        async with mcp.Client(f"http://{address}/mcp", mode=mode) as client:
            await client.list_tools()
            meta = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01"}
            result = await client.call_tool("forecast", {"city": CITY}, meta=meta)
            assert result.content[0].text == f"Rain in {CITY}"
            assert (await client.call_tool("broken", {"city": CITY})).is_error
            with pytest.raises(mcp.MCPError) as refusal:
                await client.get_prompt("absent")
            return refusal.value.code

    port = free_port()
    command = [sys.executable, Path(__file__).with_name("mcp_server.py"), str(port)]
    with running(command, tmp_path / "mcp.log") as server:
        server.logged(r"(running on)")
        output = f"--output=otlp-json={tmp_path}/spans"
        with proxy(f"http://127.0.0.1:{port}", tmp_path, output) as (address, _):
            code = asyncio.run(run(address))

    spans = {span["name"]: span for span in filed(tmp_path / "spans")}
    errors = {name: span["attributes"].get("error.type") for name, span in spans.items()}
    assert {name: error for name, error in errors.items() if error} == {
        "tools/call broken": "tool_error",
        "prompts/get absent": str(code),
    }
    call = spans["tools/call forecast"]
    assert (call["traceId"], call["parentSpanId"]) == (TRACE_ID, PARENT_ID)
    assert call["attributes"]["mcp.protocol.version"] == version
    assert call["attributes"]["gen_ai.tool.name"] == "forecast"
    assert "tools/list" in spans
    assert CITY not in (tmp_path / "spans").read_text()
