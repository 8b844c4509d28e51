"""The real boto3 through the proxy, against a mock of Bedrock that checks signatures."""

import base64
import http.server
import json
import re
import struct
import zlib
from pathlib import Path

import boto3
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.exceptions import ClientError, EventStreamError
from servers import filed, mock, proxy

CREDENTIALS = Credentials("AKIDEXAMPLE", "not-a-real-secret")
API_KEY = "not-a-real-key"
MODEL = "us.heron-7b-v1:0"
MESSAGES = [{"role": "user", "content": [{"text": "Name a river."}]}]
USAGE = {"inputTokens": 9, "outputTokens": 4, "totalTokens": 13}


def event(name, payload, kind="event"):
    pairs = {":message-type": kind, f":{kind}-type": name, ":content-type": "application/json"}
    headers = b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for key, value in pairs.items()
    )
    body = json.dumps(payload).encode()
    message = struct.pack(">II", len(headers) + len(body) + 16, len(headers))
    message += struct.pack(">I", zlib.crc32(message)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


def chunk(payload):
    return event("chunk", {"bytes": base64.b64encode(json.dumps(payload).encode()).decode()})


PIECE = event("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": "Elbe"}})
METRICS = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 9, "outputTokenCount": 4}}
RESPONSES = {
    "converse": {
        "output": {"message": {"role": "assistant", "content": [{"text": "Elbe"}]}},
        "stopReason": "end_turn",
        "usage": USAGE,
    },
    "converse-stream": event("messageStart", {"role": "assistant"})
    + PIECE
    + event("messageStop", {"stopReason": "end_turn"})
    + event("metadata", {"usage": USAGE}),
    "invoke": {"outputs": [{"text": "Elbe", "stop_reason": "stop"}]},
    "invoke-with-response-stream": chunk({"generation": "Elbe"})
    + chunk({"generation": "", "stop_reason": "stop", **METRICS}),
}


class Bedrock(http.server.BaseHTTPRequestHandler):
    def is_authorized(self, body):
        given = self.headers["authorization"]
        if given.startswith("Bearer "):
            return given == f"Bearer {API_KEY}"
        names = re.search("SignedHeaders=([^,]+)", given)[1].split(";")
        url = f"http://{self.headers['host']}{self.path}"
        request = AWSRequest("POST", url, {name: self.headers[name] for name in names}, body)
        request.context["timestamp"] = self.headers["x-amz-date"]
        signer = SigV4Auth(CREDENTIALS, "bedrock", "us-east-1")
        signed = signer.string_to_sign(request, signer.canonical_request(request))
        return given.endswith(signer.signature(signed, request))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        status, headers, response = 200, {}, RESPONSES[self.path.rsplit("/", 1)[1]]
        if not self.is_authorized(body):
            status, response = 403, {"message": "The signature does not match."}
            headers = {"x-amzn-errortype": "InvalidSignatureException:http://internal/"}
        elif "/busy/" in self.path:
            response = PIECE + event("throttlingException", {"message": "Slow down."}, "exception")
        elif self.path.endswith("/invoke"):
            headers = {
                "x-amzn-bedrock-input-token-count": 9,
                "x-amzn-bedrock-output-token-count": 4,
            }
        is_stream = isinstance(response, bytes)
        kind = "application/vnd.amazon.eventstream" if is_stream else "application/json"
        self.send_response(status)
        for name, value in {"content-type": kind, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response if is_stream else json.dumps(response).encode())


def client(endpoint):
    return boto3.Session(region_name="us-east-1").client("bedrock-runtime", endpoint_url=endpoint)


@pytest.fixture(autouse=True)
def credentials(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", CREDENTIALS.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", CREDENTIALS.secret_key)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def signed_for(upstream, address):
    """The manual's way to sign for Bedrock and to send to the proxy."""
    page = (Path(__file__).parents[2] / "docs/apis.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.S)[1].replace("127.0.0.1:4400", address)
    bedrock = client(upstream)
    exec(code, {"bedrock": bedrock})
    # An instrumented client adds this before it signs.
    context = f"00-{'a' * 32}-{'b' * 16}-01"
    bedrock.meta.events.register(
        "before-sign", lambda request, **_: request.headers.add_header("traceparent", context)
    )
    return bedrock


@pytest.mark.parametrize("has_api_key", [False, True])
def test_each_call_gives_its_tokens(has_api_key, tmp_path, monkeypatch):
    output = f"--output=otlp-json={tmp_path}/spans"
    with mock(Bedrock) as upstream, proxy(upstream, tmp_path, output) as (address, _):
        if has_api_key:
            monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", API_KEY)
        endpoint = upstream.replace("http:", "https:") if has_api_key else upstream
        bedrock = signed_for(endpoint, address)
        prompt = json.dumps({"prompt": "Name a river.", "max_tokens": 9})
        assert bedrock.converse(modelId=MODEL, messages=MESSAGES)["usage"] == USAGE
        assert len(list(bedrock.converse_stream(modelId=MODEL, messages=MESSAGES)["stream"])) == 4
        assert b"Elbe" in bedrock.invoke_model(modelId=MODEL, body=prompt)["body"].read()
        assert (
            len(list(bedrock.invoke_model_with_response_stream(modelId=MODEL, body=prompt)["body"]))
            == 2
        )
        with pytest.raises(EventStreamError):
            list(bedrock.converse_stream(modelId="busy", messages=MESSAGES)["stream"])

    *spans, throttled = filed(tmp_path / "spans")
    assert [span["name"] for span in spans] == [f"chat {MODEL}"] * 2 + [
        f"text_completion {MODEL}"
    ] * 2
    for attributes, is_stream in zip(
        (span["attributes"] for span in spans), [False, True] * 2, strict=True
    ):
        assert [attributes[f"gen_ai.usage.{kind}_tokens"] for kind in ("input", "output")] == [
            "9",
            "4",
        ]
        assert ("gen_ai.response.time_to_first_chunk" in attributes) == is_stream
        assert "error.type" not in attributes
    assert throttled["attributes"]["error.type"] == "throttlingException"


def test_a_request_that_is_signed_for_the_proxy_is_refused(tmp_path):
    output = f"--output=otlp-json={tmp_path}/spans"
    with (
        mock(Bedrock) as upstream,
        proxy(upstream, tmp_path, output) as (address, _),
        pytest.raises(ClientError, match="InvalidSignatureException"),
    ):
        client(f"http://{address}").converse(modelId=MODEL, messages=MESSAGES)
    (span,) = filed(tmp_path / "spans")
    assert (span["name"], span["attributes"]["error.type"]) == (
        f"chat {MODEL}",
        "InvalidSignatureException",
    )
