"""Reports a diffusers pipeline's stages, steps and latents with the OpenTelemetry SDK.

Copy this file into your project. It needs only torch and opentelemetry-api, and its spans mean
something to `spanloom collect`:

    with traced(pipeline, model="my-model", width=512, height=512, steps=20) as on_step_end:
        pipeline(prompt, num_inference_steps=20, callback_on_step_end=on_step_end)

A GPU runs behind the Python that feeds it. So each boundary first waits for the device, or its
queued work would count towards a later stage. A request that is not sampled waits for nothing.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from opentelemetry import trace

FACT = "spanloom.fact."
STAGE = {FACT + "stage.module": "diffusion"}
DTYPES = {
    torch.float16: "FP16",
    torch.bfloat16: "BF16",
    torch.float32: "FP32",
    torch.float64: "FP64",
}

# A part of the pipeline, its method, and SGLang's name for the stage that the method is.
METHODS = [
    (None, "check_inputs", "InputValidationStage"),
    (None, "encode_prompt", "TextEncodingStage"),
    ("scheduler", "set_timesteps", "TimestepPreparationStage"),
    (None, "prepare_latents", "LatentPreparationStage"),
    ("vae", "decode", "DecodingStage"),
    ("image_processor", "postprocess", "PostprocessStage"),
]

StepCallback = Callable[[Any, int, Any, dict[str, Any]], dict[str, Any]]

tracer = trace.get_tracer("spanloom_stages")


@contextmanager
def traced(pipeline: Any, **request: str | int | float) -> Iterator[StepCallback]:
    """Traces one call of `pipeline`, which serves one request at a time.

    `request` may have model, width, height, count, steps, guidance and seed.
    """
    facts = {f"{FACT}image.request.{key}": value for key, value in request.items()}
    facts[FACT + "image.operation"] = "generation"
    with (
        tracer.start_as_current_span(
            "generate", kind=trace.SpanKind.SERVER, attributes=facts
        ) as span,
        ExitStack() as undo,
    ):
        if not span.is_recording():
            yield lambda _pipeline, _step, _timestep, tensors: tensors
            return
        stages = Stages(pipeline.device)
        undo.callback(stages.end_denoising)
        for part, method, name in METHODS:
            owner = getattr(pipeline, part, None) if part else pipeline
            if hasattr(owner, method):
                undo.enter_context(stages.around(owner, method, name))
        yield stages.on_step_end


class Stages:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.denoising: trace.Span | None = None
        # Denoising has no method of its own. A step begins where the last stage or step ended.
        self.last_end = self.now()

    def now(self) -> int:
        if self.device.type != "cpu":
            torch.get_device_module(self.device).synchronize()
        return time.time_ns()

    @contextmanager
    def around(self, owner: Any, method: str, name: str) -> Iterator[None]:
        original, own = getattr(owner, method), vars(owner).get(method)

        def staged(*args: Any, **kwargs: Any) -> Any:
            self.end_denoising()
            with tracer.start_as_current_span(name, attributes=STAGE, start_time=self.now()):
                result = original(*args, **kwargs)
                self.last_end = self.now()
                return result

        # diffusers looks at some methods' signatures.
        staged.__wrapped__ = original  # type: ignore[attr-defined]
        vars(owner)[method] = staged
        try:
            yield
        finally:
            del vars(owner)[method]
            if own:
                vars(owner)[method] = own

    def on_step_end(
        self, _pipeline: Any, step: int, _timestep: Any, tensors: dict[str, Any]
    ) -> dict[str, Any]:
        end = self.now()
        if self.denoising is None:
            self.denoising = tracer.start_span(
                "DenoisingStage", attributes=STAGE, start_time=self.last_end
            )
        parent = trace.set_span_in_context(self.denoising)
        span = tracer.start_span(
            f"denoising_step_{step}", parent, attributes=STAGE, start_time=self.last_end
        )
        if "latents" in tensors:
            span.add_event("tensor", statistics("latents", tensors["latents"]), end)
        span.end(end)
        self.last_end = self.now()
        return tensors

    def end_denoising(self) -> None:
        if self.denoising is not None:
            self.denoising.end(self.last_end)
            self.denoising = None


def statistics(name: str, tensor: torch.Tensor) -> dict[str, Any]:
    """The attributes that Spanloom gives a tensor of its own."""
    finite = tensor[tensor.isfinite()].float()
    found: dict[str, Any] = {
        "name": name,
        "role": "backend_output",
        "dtype": DTYPES.get(tensor.dtype, str(tensor.dtype)),
        "shape": list(tensor.shape),
        "nan_count": int(tensor.isnan().sum()),
        "infinity_count": int(tensor.isinf().sum()),
    }
    if finite.numel():
        found |= {
            "min": float(finite.min()),
            "max": float(finite.max()),
            "mean": float(finite.mean()),
        }
    return {f"tensor.{key}": value for key, value in found.items()}
