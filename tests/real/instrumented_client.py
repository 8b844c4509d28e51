"""Calls a model with the `openai` client, under a real instrumentation.

    instrumented_client.py openinference|openllmetry sdk|spanloom GENERATOR_URL EMBEDDER_URL

With `sdk` it exports over OTLP. With `spanloom` it is meant for `spanloom run`.
"""

import contextlib
import sys

import openai
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

PROMPT = "the canary sings"
CREDENTIAL = "dummy-mcp-credential"


def instrument(name: str) -> None:
    if name == "openinference":
        from openinference.instrumentation.openai import OpenAIInstrumentor

        OpenAIInstrumentor().instrument()
    else:
        from opentelemetry.instrumentation import openai as openllmetry

        openllmetry.OpenAIInstrumentor().instrument()


def main(instrumentation: str, provider: str, generator_url: str, embedder_url: str) -> None:
    if provider == "sdk":
        sdk = TracerProvider()
        sdk.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(sdk)
    instrument(instrumentation)
    headers = {"X-Api-Key": CREDENTIAL}
    client = openai.OpenAI(base_url=f"{generator_url}/v1", api_key="none", max_retries=0)
    client.chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": PROMPT}],
        tools=[{"type": "function", "function": {"name": "f", "description": PROMPT}}],
        stop=[PROMPT],
        max_tokens=2,
        extra_headers=headers,
    )
    client.completions.create(model="m", prompt=PROMPT, max_tokens=2)
    embedder = client.with_options(base_url=f"{embedder_url}/v1")
    embedder.embeddings.create(model="m", input=[PROMPT])
    # The server may refuse such a tool. The request is traced either way.
    with contextlib.suppress(openai.APIStatusError):
        client.responses.create(
            model="m",
            input=PROMPT,
            max_output_tokens=16,
            tools=[{"type": "mcp", "server_label": "s", "authorization": CREDENTIAL}],
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
