"""Lets the engines start without compiled packages that the tests never call.

This runs in every process that has this folder on its path, since the engines spawn their workers.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.metadata import version
from types import ModuleType


class Missing(type):
    """Can be imported, subclassed and named in annotations. Calling it is an error."""

    def __getattr__(cls, name):
        return missing(cls.__name__, name)

    def __call__(cls, *args, **kwargs):
        raise RuntimeError(f"{cls.__name__} is not installed")

    def __get_pydantic_core_schema__(cls, *args):
        return {"type": "any"}


def missing(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Missing(f"{owner}.{name}", (), {})


class MissingPackages:
    """The last finder, so an installed package wins."""

    names = os.environ.get("ENGINE_TEST_MISSING", "").split(",")

    def find_spec(self, name, path=None, target=None):
        # sgl_kernel has norms of its own, which it takes when that import fails.
        if name.split(".")[0] in self.names and name != "flashinfer.norm":
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = lambda name: missing(module.__name__, name)


sys.meta_path.append(MissingPackages())
if version("torch").endswith("+cpu"):
    # It registers compiled operators, which do not load beside a CPU build of torch.
    sys.modules["torchvision._meta_registrations"] = ModuleType("torchvision._meta_registrations")
