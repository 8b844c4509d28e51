"""`spanloom.torch`, on real models."""

import copy
import io
import json
import threading
import time

import pytest
import spanloom.torch
import torch
import transformers
from torch import nn

IDS = torch.tensor([[1, 2, 3]])


@pytest.fixture
def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=3))


def verdict(span):
    keys = ("kind", "span", "tensor", "role")
    return tuple(span["attributes"].get(f"tensor.first_non_finite.{key}") for key in keys)


class Function(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize(
    ("depth", "blamed"),
    [(1, "model"), (3, "model.layers.1.mlp"), (9, "model.layers.1.mlp.up_proj")],
)
def test_the_first_layer_is_named_at_default_settings(rig, llama, depth, blamed):
    expected = llama(IDS).logits
    spanloom.torch.instrument(llama, rig.host, depth=depth)
    assert torch.equal(llama(IDS).logits, expected)
    root, *layers = rig.spans()
    assert root["name"] == "LlamaForCausalLM" and verdict(root)[0] is None
    [logits] = [e["attributes"] for e in root["events"]]
    assert (
        logits["tensor.name"] == "output.logits" and logits["tensor.max"] == expected.max().item()
    )
    assert blamed in [layer["name"] for layer in layers]

    llama.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    llama(input_ids=IDS)
    assert verdict(rig.spans()[0])[:2] == ("nan", blamed)


def test_a_mask_is_not_blamed_and_code_between_layers_is(rig):
    mask = Function(lambda _, x: {"kept": [x.masked_fill(x < 0, -torch.inf)]})
    block = Function(lambda m, x: m.last(m.mask(x)["kept"][0] * 0), mask=mask, last=nn.ReLU())
    model = nn.Sequential(nn.Identity(), block, nn.Tanh())
    spanloom.torch.instrument(model, rig.host)
    model(torch.tensor([1.0, -1.0]))
    spans = rig.spans()
    assert verdict(spans[0]) == ("nan", "1", "output", "output")
    assert spans[3]["events"][1]["attributes"]["tensor.name"] == "output.kept.0"
    model(torch.tensor([torch.nan]))
    assert verdict(rig.spans()[0]) == ("nan", "Sequential", "input", "input")


def test_keep_nan_finds_one_among_requests_that_are_not_sampled(start):
    rig = start({"sampling.rate": 0, "sampling.keep.nan": True})
    model = nn.Sequential(Function(lambda _, x: x.log()))
    spanloom.torch.instrument(model, rig.host)
    images = torch.ones(2, 3, 1024, 1024)
    for value in (1.0, 0.0, -1.0):
        images[1, 2, 1000, 1000] = value
        with rig.host.request("request"):
            model(images.to(memory_format=torch.channels_last))
    request, _, layer = rig.spans()
    assert verdict(request)[:2] == ("nan", "0")
    assert layer["events"][1]["attributes"]["tensor.nan_count"] == "1"


def test_a_request_that_is_not_recorded_and_a_removal_leave_no_hooks(start, llama):
    def hooks():
        return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in llama.modules())

    rig, seen = start({"sampling.rate": 2, "metrics.enabled": True}), []
    llama.lm_head.register_forward_hook(lambda *_: seen.append(hooks() - 1))
    spanloom.torch.instrument(llama, rig.host)
    with spanloom.torch.instrument(llama, rig.host):
        llama(IDS), llama(IDS), llama(IDS)
        saved = io.BytesIO()
        torch.save(llama.model, saved)
        copy.deepcopy(llama)(IDS)
    llama(IDS)
    assert seen[0] == seen[2] == 2 and seen[1] > 20 and seen[-1] == 0
    assert [name for name, parent in rig.tree() if not parent] == ["LlamaForCausalLM"]


def test_an_exception_fails_its_layer_and_threads_keep_their_own_trees(rig):
    together = threading.Barrier(2)
    model = nn.Sequential(Function(lambda _, x: x + together.wait()), nn.Linear(2, 2))
    spanloom.torch.instrument(model, rig.host)
    thread = threading.Thread(target=model, args=[torch.ones(2)])
    thread.start()
    with pytest.raises(RuntimeError):
        model(torch.ones(3))
    thread.join()
    spans = rig.spans()
    failed = [span["name"] for span in spans if span.get("status", {}).get("code") == 2]
    assert (len(spans), failed) == (6, ["Sequential", "1"])


def test_a_model_may_call_itself_inside_an_except_block_and_give_float8(rig):
    def retry(model, x):
        try:
            return model(x[1:]) if len(x) else x[0]
        except IndexError:
            return model.nothing(x) or torch.tensor([torch.nan]).to(torch.float8_e5m2)

    model = Function(retry, nothing=Function(lambda *_: None))
    spanloom.torch.instrument(model, rig.host)
    model(torch.ones(1))
    outer, inner, nothing = rig.spans()
    assert outer["attributes"]["tensor.first_non_finite.span_id"] == inner["spanId"]
    assert not nothing.get("status")


@pytest.mark.parametrize("how", ["after", "before", "in place", "forward", "inner", "function"])
def test_torch_compile_makes_whole_graphs_and_does_not_compile_again(start, how):
    torch.compiler.reset()
    rig, graphs = start({"sampling.rate": 2}), []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    inner = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    model = Function(lambda m, x: m.inner(x) + 1, inner=inner)
    expected = model(torch.ones(2))
    if how == "before":
        model = torch.compile(model, **options)
    elif how == "forward":
        model.forward = torch.compile(model.forward, **options)
    elif how == "inner":
        model.inner = torch.compile(inner, **options)
    elif how == "function":
        model.function = torch.compile(model.function, **options)
    spanloom.torch.instrument(model, rig.host)
    if how == "after":
        model = torch.compile(model, **options)
    elif how == "in place":
        model.compile(**options)
    for _ in range(12):
        assert torch.equal(model(torch.ones(2)), expected)
    assert len(graphs) <= 2 and graphs
    traced = {"after": 0, "in place": 0, "inner": 12}
    assert len(rig.spans()) == traced.get(how, 6)


def test_perfetto_lays_a_span_on_the_profilers_clock(tmp_path):
    outputs = {"perfetto": tmp_path / "spans.json"}
    with (
        spanloom.Host(
            outputs=outputs, settings={"plugins.perfetto.config.clock": "pytorch"}
        ) as host,
        torch.profiler.profile() as profile,
        torch.profiler.record_function("around"),
    ):
        time.sleep(0.05)
        with host.request("request"):
            time.sleep(0.05)
        time.sleep(0.05)
    profile.export_chrome_trace(str(tmp_path / "profile.json"))

    def interval(file, name):
        events = json.loads((tmp_path / file).read_text())["traceEvents"]
        (event,) = [event for event in events if event["name"] == name]
        return event["ts"], event["ts"] + event["dur"]

    around, request = interval("profile.json", "around"), interval("spans.json", "request")
    assert around[0] < request[0] < request[1] < around[1]
