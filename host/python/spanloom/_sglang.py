"""Under `spanloom run`: the stages, steps and tensors of SGLang's diffusion server.

Each public function is given one of SGLang's modules when that has been imported. If anything is
not as expected there, all hooks only pass their calls on from then on.
"""

import functools
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ._in_engine import VARIABLE
from ._native import Span
from .diffusers import _Call

HOOKED_FILES = [
    "runtime/entrypoints/utils.py",
    "runtime/pipelines/diffusers_pipeline.py",
    "runtime/utils/perf_logger.py",
    "runtime/utils/trace_wrapper.py",
]
# Stages are at the level of `gpu_forward`, and steps at that of SGLang's `decode_loop`.
STAGE_LEVEL, STEP_LEVEL, NEVER = 2, 3, 255
# What stages leave on the request that they pass along.
TENSORS = ["prompt_embeds", "negative_prompt_embeds", "image_embeds", "image_latent", "latents"]
TENSORS += ["audio_latents", "output"]


class Forward(threading.local):
    """This thread's `gpu_forward`."""

    def __init__(self) -> None:
        # That span, and then the stages that are open in it.
        self.spans: list[Span] = []
        self.step_level = STEP_LEVEL


_forward = Forward()
_has_given_up = False


@contextmanager
def _guard() -> Iterator[None]:
    global _has_given_up
    try:
        yield
    except Exception as error:
        _has_given_up = True
        # The file makes it one warning for all of the engine's processes.
        with suppress(OSError, KeyError), Path(os.environ[VARIABLE], "warned").open("x"):
            message = "this SGLang differs from 1.0.1, so its diffusion stages are not traced: %r"
            logging.getLogger("spanloom").warning(message, error)


def _replace(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Has `hook` called with the original function and its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if _has_given_up else hook(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def _own(span: object) -> Span | None:
    """Ours, behind one of OpenTelemetry's."""
    own: Span | None = getattr(span, "own", None)
    return own if own is not None and own.is_recording else None


def check_layout(package: Any) -> None:
    with _guard():
        for file in HOOKED_FILES:
            Path(package.__path__[0], file).stat()


def describe_requests(module: Any) -> None:
    def prepare_request(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        request = original(*args, **kwargs)
        with _guard():
            if root := _own(getattr(request.trace_ctx, "root_span", None)):
                server = args[0] if args else kwargs["server_args"]
                root.image_request(
                    model=getattr(server, "served_model_name", None) or server.model_path,
                    width=request.width,
                    height=request.height,
                    count=request.num_outputs_per_prompt,
                    steps=request.num_inference_steps,
                    guidance=request.guidance_scale,
                    seed=request.seed if isinstance(request.seed, int) else None,
                    prompt=request.prompt if isinstance(request.prompt, str) else None,
                )
        return request

    with _guard():
        _replace(module, "prepare_request", prepare_request)


def follow_slices(module: Any) -> None:
    @contextmanager
    def trace_req(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
        with (
            original(*args, **kwargs) as context,
            _failing(_own(getattr(context, "root_span", None))),
        ):
            yield context

    @contextmanager
    def trace_slice(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
        with original(*args, **kwargs) as context, ExitStack() as undo:
            with _guard():
                _enter_slice(context, undo)
            yield context

    with _guard():
        _replace(module, "trace_req", trace_req)
        _replace(module, "trace_slice", trace_slice)


def _enter_slice(context: Any, undo: ExitStack) -> None:
    # Of a batch of requests, only the first has a thread's context.
    thread = context.thread_context if context.tracing_enable else None
    if thread and thread.cur_slice_stack and not _forward.spans:
        innermost = thread.cur_slice_stack[-1]
        if innermost.slice_name == "gpu_forward" and (span := _own(innermost.span)):
            _forward.step_level = STEP_LEVEL if context.trace_level >= STEP_LEVEL else NEVER
            _forward.spans.append(span)
            undo.callback(_forward.spans.clear)
            undo.enter_context(_failing(span))


@contextmanager
def _failing(span: Span | None) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if span is not None:
            span.record_exception(error)
        raise


class Stage:
    """The span of one `StageProfiler`. `variables` are those of the code that uses it."""

    def __init__(self, name: str, variables: Callable[[], Mapping[str, Any]]) -> None:
        self.is_step = name.startswith("denoising_step_")
        level = _forward.step_level if self.is_step else STAGE_LEVEL
        self.span = _forward.spans[-1].stage(name, module="diffusion", level=level)
        self.timer = self.span.device_timer()
        self.known: set[int] = set()
        if self.span.records_tensors and not self.is_step:
            self.known = {id(tensor) for _, tensor in self.tensors(variables())}
        _forward.spans.append(self.span)

    def end(self, error: BaseException | None, variables: Callable[[], Mapping[str, Any]]) -> None:
        if self.span in _forward.spans:
            _forward.spans.remove(self.span)
        self.timer.end()
        if error is not None:
            self.span.record_exception(error)
        elif self.span.records_tensors:
            for name, tensor in self.tensors(variables()):
                if id(tensor) not in self.known:
                    self.span.tensor(name, tensor)
        self.span.end()

    def tensors(self, variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        if self.is_step:
            found = {"latents": getattr(variables.get("ctx"), "latents", variables.get("latents"))}
        else:
            request = variables.get("result", variables.get("batch"))
            found = {name: getattr(request, name, None) for name in TENSORS}
        for name, value in found.items():
            for tensor in value if isinstance(value, list) else [value]:
                if sys.modules["torch"].is_tensor(tensor):
                    yield name, tensor


def trace_stages(module: Any) -> None:
    # The hooks' callers are `_replace`'s wrapper, and then SGLang's code.
    def enter(original: Callable[..., Any], profiler: Any) -> Any:
        result = original(profiler)
        if _forward.spans:
            with _guard():
                caller = sys._getframe(2)
                profiler._spanloom_stage = Stage(profiler.stage_name, lambda: caller.f_locals)
        return result

    def leave(original: Callable[..., Any], profiler: Any, *exception: Any) -> Any:
        try:
            return original(profiler, *exception)
        finally:
            with _guard():
                if stage := vars(profiler).pop("_spanloom_stage", None):
                    caller = sys._getframe(2)
                    stage.end(exception[1], lambda: caller.f_locals)

    with _guard():
        _replace(module.StageProfiler, "__enter__", enter)
        _replace(module.StageProfiler, "__exit__", leave)


def trace_diffusers(module: Any) -> None:
    def forward(original: Callable[..., Any], stage: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as undo:
            if _forward.spans:
                with _guard():
                    levels = (STAGE_LEVEL, _forward.step_level)
                    _Call(stage.diffusers_pipe, _forward.spans[-1], levels).watch(undo)
            return original(stage, *args, **kwargs)

    with _guard():
        _replace(module.DiffusersExecutionStage, "forward", forward)
