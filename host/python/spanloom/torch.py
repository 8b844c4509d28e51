"""Traces the modules of a PyTorch model, and names the first that makes a NaN.

spanloom.torch.instrument(model, host)
"""

from __future__ import annotations

import dataclasses
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

import torch

from ._host import Host
from ._native import Error, Span

__all__ = ["Instrumentation", "instrument"]

# Of one module's inputs or outputs: how many tensors are read, and how deep they may lie.
_MAX_TENSORS, _MAX_NESTING = 64, 8
_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict)


def instrument(
    model: torch.nn.Module, host: Host, *, depth: int = 3, name: str | None = None
) -> Instrumentation:
    """Traces every later call of `model`. It replaces an earlier instrumentation of that model.

    Args:
        depth: How many levels of modules get spans, beneath the model's own. A `ModuleList` or a
            `ModuleDict` is no level.
        name: The model's, for its span and its sampling settings. By default it is its class's.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"give a torch.nn.Module, not a {type(model).__name__}")
    for hook in list(model._forward_pre_hooks.values()):
        if isinstance(hook, _Hook) and hook.owner is not None and hook.module is model:
            hook.owner.remove()
    return Instrumentation(model, host, depth, name or type(model).__name__)


class Instrumentation:
    """The hooks on one model. As a context manager, it removes them at the end of its block."""

    def __init__(self, model: torch.nn.Module, host: Host, depth: int, name: str) -> None:
        self._model, self._host, self._name = model, host, name
        self._open = _OpenCalls()
        self._lock = threading.Lock()
        self._recorded_calls = 0
        # A hook slows its module down, so those beneath the model are there only while a call of it
        # is recorded. Each comes back under its old id, or code that `torch.compile` has seen with
        # it would be compiled again for every such call.
        self._inner: list[tuple[dict[int, Any], int, _Hook]] = []
        self._handles = self._hook(model, name, self._enter_model, self._leave_model)
        for path, module in _beneath(model, depth, "", {model}):
            handles = self._hook(module, path, self._enter, self._leave)
            tables = (module._forward_pre_hooks, module._forward_hooks)
            for table, handle in zip(tables, handles, strict=True):
                self._inner.append((table, handle.id, table.pop(handle.id)))
            self._handles += handles
        for device in {weight.device.index for weight in model.parameters() if weight.is_cuda}:
            # Each tensor says so, if it fails.
            with suppress(Error):
                host.prepare_gpu(device)

    def remove(self) -> None:
        """Takes the hooks off the model."""
        with self._lock:
            for handle in self._handles:
                handle.remove()
            self._inner.clear()

    def __enter__(self) -> Instrumentation:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _hook(
        self, module: Any, name: str, enter: Callable[..., None], leave: Callable[..., None]
    ) -> list[Any]:
        return [
            module.register_forward_pre_hook(_Hook(self, module, name, enter), with_kwargs=True),
            module.register_forward_hook(_Hook(self, module, name, leave), always_call=True),
        ]

    def _count_call(self, change: int) -> None:
        with self._lock:
            self._recorded_calls += change
            if (self._recorded_calls, change) == (1, 1):
                for table, key, hook in self._inner:
                    table[key] = hook
            elif self._recorded_calls == 0:
                for table, key, _ in self._inner:
                    table.pop(key, None)

    def _enter_model(self, hook: _Hook, args: Any, kwargs: Any) -> None:
        calls = self._open.calls
        if calls and any(
            frame is calls[0].frame for frame, _ in traceback.walk_stack(sys._getframe())
        ):
            self._enter(hook, args, kwargs)
            return
        # Ctrl-C leaves a call without running its hooks.
        if calls:
            calls.clear()
            self._count_call(-1)
        span = self._host.request(self._name, model=self._name, kind="internal")
        if span._may_be_traced:
            self._count_call(1)
            self._begin(span, hook, args, kwargs)
            # That of PyTorch's code which called the hook.
            calls[0].frame = sys._getframe(2)

    def _leave_model(self, hook: _Hook, args: Any, output: Any) -> None:
        if calls := self._open.calls:
            while calls[-1].module is not hook.module:
                calls.pop()
            self._leave(hook, args, output)
            if not calls:
                self._count_call(-1)

    def _enter(self, hook: _Hook, args: Any, kwargs: Any) -> None:
        if self._open.calls:
            self._begin(self._open.calls[-1].span.child(hook.name), hook, args, kwargs)

    def _begin(self, span: Span, hook: _Hook, args: Any, kwargs: Any) -> None:
        self._open.calls.append(_Call(hook.module, span, sys.exc_info()[1]))
        span.set_attribute("torch.module.class", type(hook.module).__name__)
        given = {"input": args[0] if len(args) == 1 else args, **kwargs}
        named = (pair for name, value in given.items() for pair in _tensors(name, value))
        for name, tensor in itertools.islice(named, _MAX_TENSORS):
            if tensor.is_floating_point():
                span._statistics(name, tensor, "input")

    def _leave(self, hook: _Hook, _args: Any, output: Any) -> None:
        if not self._open.calls or self._open.calls[-1].module is not hook.module:
            return
        call = self._open.calls.pop()
        span = call.span
        # PyTorch also runs this hook while it handles the module's exception.
        if (error := sys.exc_info()[1]) is not None and error is not call.earlier_error:
            span.record_exception(error)
        for name, tensor in itertools.islice(_tensors("output", output), _MAX_TENSORS):
            span._statistics(name, tensor, "output")
        span.end()


@dataclasses.dataclass
class _Call:
    module: object
    span: Span
    # The exception that the caller was handling.
    earlier_error: BaseException | None
    frame: FrameType | None = None


class _OpenCalls(threading.local):
    def __init__(self) -> None:
        # This thread's, from the model's own inwards.
        self.calls: list[_Call] = []


@dataclasses.dataclass(eq=False)
class _Hook:
    """It does nothing inside compiled code, and neither does its copy on a copy of the model."""

    owner: Instrumentation | None = None
    module: object = None
    name: str = ""
    call: Callable[..., None] | None = None

    def __call__(self, module: object, *arguments: object) -> None:
        if not torch.compiler.is_compiling() and self.call is not None and module is self.module:
            self.call(self, *arguments)

    def __reduce__(self) -> tuple[type[_Hook], tuple[()]]:
        return _Hook, ()


def _beneath(
    module: torch.nn.Module, depth: int, prefix: str, seen: set[torch.nn.Module]
) -> Iterator[tuple[str, torch.nn.Module]]:
    """Each module that gets a span, with its path. Compiled and scripted ones are not entered."""
    is_compiled = hasattr(module, "_orig_mod") or module._compiled_call_impl is not None
    if depth < 1 or is_compiled or hasattr(module.forward, "_torchdynamo_orig_callable"):
        return
    for name, child in module.named_children():
        if child in seen or isinstance(child, torch.jit.ScriptModule):
            continue
        seen.add(child)
        is_level = not isinstance(child, _CONTAINERS)
        if is_level:
            yield prefix + name, child
        yield from _beneath(child, depth - is_level, f"{prefix}{name}.", seen)


def _tensors(name: str, value: Any, nesting: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """Those that have numbers to read, in tuples, lists, mappings and data classes."""
    if isinstance(value, torch.Tensor):
        if value.layout is torch.strided and not (value.is_meta or value.is_complex()):
            is_float8 = value.element_size() == 1 and "float8" in str(value.dtype)
            yield name, value.detach().bfloat16() if is_float8 else value
        return
    members: Any = ()
    if isinstance(value, Mapping):
        members = value.items()
    elif isinstance(value, tuple | list):
        members = zip(getattr(value, "_fields", range(_MAX_TENSORS)), value, strict=False)
    elif dataclasses.is_dataclass(value):
        members = (
            (each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)
        )
    if nesting < _MAX_NESTING:
        for key, member in members:
            yield from _tensors(f"{name}.{key}", member, nesting + 1)
