"""Lets SGLang import its GPU and vision packages, and raises if it ever calls a kernel."""

import importlib.machinery
import sys
import types

ABSENT = ("torchvision", "sgl_kernel", "sglang.srt.multimodal.exact_gpu_image_preprocess")


class Absent(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *args, **kwargs):
        if cls.__name__.startswith("torchvision"):  # called at import, and never for text
            return
        raise NotImplementedError(f"{cls.__name__} is not installed")


class Module(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}", (), {})


class Finder:
    def find_spec(self, name, path=None, target=None):
        only_asking = sys._getframe(2).f_code.co_name == "find_spec"  # transformers must hear "not installed"
        if name.startswith(ABSENT) and not only_asking:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Module(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Finder())
