"""Lets SGLang import its package of native kernels, which has no build for this CPU.

Every name in it is there, and raises if it is called.
"""

import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn


class Kernels(ModuleType):
    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def kernel(*_: object, **__: object) -> NoReturn:
            raise NotImplementedError(f"{self.__name__}.{name}")

        return kernel


class Importer(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        # SGLang has a fallback for `scalar_type`, which needs the import to fail.
        if name.partition(".")[0] != "sgl_kernel" or name.endswith("scalar_type"):
            return None
        return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return Kernels(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


sys.meta_path.append(Importer())
