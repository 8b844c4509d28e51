"""Popular instrumentations give the same spans on our provider as on the SDK."""

import json
from http.server import BaseHTTPRequestHandler

import pytest
from servers import filed, mock

START = """
import json, os, sys
from opentelemetry import trace
if os.environ["PROVIDER"] == "spanloom":
    import spanloom, spanloom.otel
    plugins = {f"plugins.{name}.enabled": False for name in ("genai", "cost")}
    host = spanloom.Host(outputs={"otlp-json": "spans"}, settings=plugins)
    provider = spanloom.otel.TracerProvider(host)
else:
    from opentelemetry.sdk.trace import TracerProvider, export
    provider = TracerProvider()
    line = lambda span: span.to_json(indent=None) + "\\n"
    exporter = export.ConsoleSpanExporter(out=open("sdk", "w"), formatter=line)
    provider.add_span_processor(export.SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
CHAT = {"model": "m", "messages": [{"role": "user", "content": "What is 2 plus 2?"}]}
"""
CALLS = """
import openai
client = openai.OpenAI(max_retries=0)
client.chat.completions.create(**CHAT)
list(client.chat.completions.create(**CHAT, stream=True))
try:
    client.embeddings.create(model="m", input="x")
except openai.NotFoundError:
    pass
"""
PROGRAMS = {
    "smolagents": """
import smolagents
from openinference.instrumentation.smolagents import SmolagentsInstrumentor
SmolagentsInstrumentor().instrument(tracer_provider=provider)
agent = smolagents.ToolCallingAgent([], smolagents.OpenAIServerModel("m"), verbosity_level=-1)
assert agent.run("What is 2 plus 2?") == "4"
""",
    "langchain": """
from langchain_core.language_models import FakeListChatModel
from langchain_core.prompts import ChatPromptTemplate
from openinference.instrumentation.langchain import LangChainInstrumentor
LangChainInstrumentor().instrument(tracer_provider=provider)
chain = ChatPromptTemplate.from_template("{x}") | FakeListChatModel(responses=["4"])
assert chain.invoke({"x": "What is 2 plus 2?"}).content == "4"
""",
    "openinference": """
from openinference.instrumentation.openai import OpenAIInstrumentor
OpenAIInstrumentor().instrument(tracer_provider=provider)
"""
    + CALLS,
    "openllmetry": """
from opentelemetry.instrumentation.openai import OpenAIInstrumentor
OpenAIInstrumentor().instrument(tracer_provider=provider)
"""
    + CALLS,
    "fastapi": """
import fastapi, fastapi.testclient
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
app = fastapi.FastAPI()
app.get("/divide/{by}")(lambda by: 1 / int(by))
FastAPIInstrumentor.instrument_app(app)
client = fastapi.testclient.TestClient(app, raise_server_exceptions=False)
assert [client.get(f"/divide/{by}").status_code for by in (1, 0)] == [200, 500]
""",
}


class OpenAi(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        function = {"name": "final_answer", "arguments": '{"answer": "4"}'}
        call = {"index": 0, "id": "c", "type": "function", "function": function}
        message = {"role": "assistant", "content": "4", "tool_calls": [call]}
        key = "delta" if asked.get("stream") else "message"
        usage = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
        choice = {"index": 0, key: message, "finish_reason": "tool_calls"}
        body = json.dumps({"id": "r", "model": "m", "choices": [choice], "usage": usage})
        self.send_response(200 if "chat" in self.path else 404)
        self.send_header(
            "content-type", "text/event-stream" if key == "delta" else "application/json"
        )
        self.end_headers()
        self.wfile.write((f"data: {body}\n\ndata: [DONE]\n\n" if key == "delta" else body).encode())


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_spans_are_the_sdks(run, tmp_path, name):
    with mock(OpenAi) as url:
        env = ["env", f"OPENAI_BASE_URL={url}/v1", "OPENAI_API_KEY=none", "HF_HUB_OFFLINE=1"]
        run(START + PROGRAMS[name], *env, "PROVIDER=sdk")
        assert "spanloom" not in run(START + PROGRAMS[name], *env, "PROVIDER=spanloom").stderr

    def outline(spans, own_id, parent_key, is_error):
        names = {own_id(span): span["name"] for span in spans}
        return sorted(
            (
                span["name"],
                names.get(span.get(parent_key), ""),
                sorted(span["attributes"]),
                [event["name"] for event in span["events"]],
                is_error(span.get("status", {})),
            )
            for span in spans
        )

    theirs = [json.loads(line) for line in (tmp_path / "sdk").read_text().splitlines()]
    assert len(theirs) >= 3
    assert outline(
        filed(tmp_path / "spans"),
        lambda s: s["spanId"],
        "parentSpanId",
        lambda s: s.get("code") == 2,
    ) == outline(
        theirs,
        lambda s: s["context"]["span_id"],
        "parent_id",
        lambda s: s["status_code"] == "ERROR",
    )
