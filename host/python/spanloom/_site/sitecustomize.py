"""Under `spanloom run`, this runs first. It imports Spanloom only with an engine's tracing."""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))
DIFFUSION = "sglang.multimodal_gen"


class AfterImport:
    """Calls a function of Spanloom's with each of these modules, once it has run."""

    hooks = {
        "opentelemetry.trace": ("_in_engine", "set_provider"),
        "tensorrt_llm.llmapi.tracing": ("_in_engine", "replace_init_tracer"),
        DIFFUSION: ("_sglang", "check_layout"),
        f"{DIFFUSION}.runtime.entrypoints.utils": ("_sglang", "describe_requests"),
        f"{DIFFUSION}.runtime.utils.trace_wrapper": ("_sglang", "follow_slices"),
        f"{DIFFUSION}.runtime.utils.perf_logger": ("_sglang", "trace_stages"),
        f"{DIFFUSION}.runtime.pipelines.diffusers_pipeline": ("_sglang", "trace_diffusers"),
    }

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.hooks:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_hook(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                self.hook(module)

        loader.exec_module = execute_and_hook
        return spec

    def hook(self, module: ModuleType) -> None:
        try:
            ours, function = self.hooks[module.__name__]
            getattr(importlib.import_module(f"spanloom.{ours}"), function)(module)
        except Exception as error:
            print(f"spanloom: {sys.executable} is not traced: {error!r}", file=sys.stderr)


def run_the_shadowed_one() -> None:
    others = [path for path in sys.path if os.path.abspath(path) != HERE]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, AfterImport())
run_the_shadowed_one()
