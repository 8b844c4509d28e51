"""Traces the stages, steps and tensors of a diffusers pipeline.

spanloom.diffusers.instrument(pipeline, host)
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from ._host import Host
from ._native import Error, Span

__all__ = ["instrument"]

Pipeline = TypeVar("Pipeline")

# A part of the pipeline, its method, SGLang's name for that stage, and the tensors that it returns.
_STAGES = [
    (None, "check_inputs", "InputValidationStage", ()),
    (
        None,
        "encode_prompt",
        "TextEncodingStage",
        ("prompt_embeds", "embeds_1", "embeds_2", "embeds_3"),
    ),
    (None, "encode_image", "ImageEncodingStage", ("image_embeds",)),
    ("vae", "encode", "ImageVAEEncodingStage", ()),
    ("scheduler", "set_timesteps", "TimestepPreparationStage", ()),
    (None, "prepare_latents", "LatentPreparationStage", ("latents",)),
    ("vae", "decode", "DecodingStage", ("image",)),
    ("image_processor", "postprocess", "PostprocessStage", ()),
]
_DENOISERS = ("unet", "transformer", "transformer_2")
# Our keywords, and those of a pipeline's call.
_REQUEST = {
    "width": "width",
    "height": "height",
    "count": "num_images_per_prompt",
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
}


def instrument(pipeline: Pipeline, host: Host, *, model: str | None = None) -> Pipeline:
    """Traces every later call of `pipeline`, and returns it.

    `model` is its name in the trace, and by default the one that it was loaded under. Of calls at
    the same time, only the first has its stages.
    """
    base: Any = getattr(type(pipeline), "_untraced", type(pipeline))
    signature, watching = inspect.signature(base.__call__), threading.Lock()
    if (stream := _stream(pipeline)) is not None:
        # Each span and tensor says so, if it fails.
        with suppress(Error):
            host.prepare_gpu(stream.device_index)

    @functools.wraps(base.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        name = model or getattr(self, "name_or_path", None) or base.__name__
        with host.request("generate", model=name) as span, ExitStack() as undo:
            if span.is_recording:
                given = _arguments(signature, (self, *args), kwargs)
                prompt = given.get("prompt")
                asked = {ours: given.get(theirs) for ours, theirs in _REQUEST.items()}
                span.image_request(
                    model=name, prompt=prompt if isinstance(prompt, str) else None, **asked
                )
                if watching.acquire(blocking=False):
                    undo.callback(watching.release)
                    _Call(self, span).watch(undo)
            return base.__call__(self, *args, **kwargs)

    # Python looks `__call__` up on the class. diffusers saves a pipeline under its class's name.
    members = {"__call__": call, "__module__": base.__module__, "_untraced": base}
    members["__reduce_ex__"] = lambda self, _: (object.__new__, (base,), vars(self))
    pipeline.__class__ = type(base.__name__, (base,), members)
    return pipeline


def _stream(pipeline: Any) -> Any:
    """This thread's on the GPU that the pipeline computes on, also with offloading, or None."""
    device = getattr(pipeline, "_execution_device", None)
    if getattr(device, "type", None) != "cuda":
        return None
    return sys.modules["torch"].cuda.current_stream(device)


def _arguments(signature: inspect.Signature, args: Any, kwargs: Any) -> Mapping[str, Any]:
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError:
        return {}
    bound.apply_defaults()
    return bound.arguments


class _Call:
    """Denoising has no method of its own. A step runs from its first use of the denoiser until the
    scheduler has stepped."""

    def __init__(self, pipeline: Any, request: Span, levels: tuple[int, int] = (1, 1)) -> None:
        self.pipeline, self.request = pipeline, request
        self.stage_level, self.step_level = levels
        self.denoising: Span | None = None
        self.step: Span | None = None
        self.steps = 0
        self.thread = threading.get_ident()
        self.in_stage = False
        self.stream = _stream(pipeline)
        self.denoising_timer, self.step_timer = ExitStack(), ExitStack()

    def watch(self, undo: ExitStack) -> None:
        for part, method, name, tensors in _STAGES:
            owner = getattr(self.pipeline, part, None) if part else self.pipeline
            self.around(owner, method, functools.partial(self.stage, name, tensors), undo)
        self.around(getattr(self.pipeline, "scheduler", None), "step", self.finish_step, undo)
        for part in _DENOISERS:
            denoiser = getattr(self.pipeline, part, None)
            if denoiser is not None and hasattr(denoiser, "register_forward_pre_hook"):
                hook = sys.modules["torch"].compiler.disable(self.before_denoiser)
                undo.callback(denoiser.register_forward_pre_hook(hook).remove)
        undo.push(self.finish)

    def around(self, owner: Any, method: str, call: Callable[..., Any], undo: ExitStack) -> None:
        """Has `call` run each of this thread's calls of a method, if `owner` has that."""
        original = getattr(owner, method, None)
        if original is None:
            return

        # diffusers looks at some methods' signatures.
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            run = functools.partial(original, *args, **kwargs)
            return call(run) if threading.get_ident() == self.thread else run()

        members = vars(owner)
        if method in members:
            undo.callback(members.update, {method: members[method]})
        else:
            undo.callback(members.pop, method, None)
        members[method] = wrapper

    def finish(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            for span in filter(None, (self.step, self.denoising)):
                span.record_exception(error)
        self.end_denoising()

    def stage(self, name: str, tensors: tuple[str, ...], run: Callable[[], Any]) -> Any:
        if self.in_stage or self.step is not None:
            return run()
        self.end_denoising()
        self.in_stage = True
        try:
            with self.request.stage(name, module="diffusion", level=self.stage_level) as span:
                with self.timer(span):
                    result = run()
                self.record(span, tensors, result)
                return result
        finally:
            self.in_stage = False

    def before_denoiser(self, *_: object) -> None:
        if threading.get_ident() == self.thread:
            self.open_step()

    def open_step(self) -> Span:
        if self.denoising is None:
            self.denoising = self.request.stage(
                "DenoisingStage", module="diffusion", level=self.stage_level
            )
            self.denoising_timer = self.timer(self.denoising)
        if self.step is None:
            self.step = self.denoising.stage(
                f"denoising_step_{self.steps}", module="diffusion", level=self.step_level
            )
            self.step_timer = self.timer(self.step)
            self.steps += 1
        return self.step

    def finish_step(self, run: Callable[[], Any]) -> Any:
        span = self.open_step()
        with self.step_timer:
            result = run()
        self.record(span, ("latents",), result)
        span.end()
        self.step = None
        return result

    def end_denoising(self) -> None:
        self.step_timer.close()
        self.denoising_timer.close()
        for span in filter(None, (self.step, self.denoising)):
            span.end()
        self.step = self.denoising = None

    def timer(self, span: Span) -> ExitStack:
        """A GPU runs behind the Python that feeds it, so only it can tell a stage's time."""
        running = ExitStack()
        if self.stream is not None:
            running.enter_context(span.device_timer(self.stream))
        return running

    def record(self, span: Span, names: tuple[str, ...], result: Any) -> None:
        if span.records_tensors:
            for name, value in zip(names, _parts(result), strict=False):
                if sys.modules["torch"].is_tensor(value):
                    span.tensor(name, value)


def _parts(result: object) -> Iterable[Any]:
    """A method returns one thing, a tuple, or one of diffusers' outputs, which are mappings."""
    if isinstance(result, Mapping):
        return result.values()
    return result if isinstance(result, tuple) else [result]
