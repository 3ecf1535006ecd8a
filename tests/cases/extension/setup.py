import os

import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

# As in much research code, the kernels are left out unless a GPU is in sight.
if torch.cuda.is_available() or os.environ.get("FORCE_CUDA") == "1":
    extension = CUDAExtension("doubler", ["doubler.cpp", "kernel.cu"], define_macros=[("WITH_CUDA", None)])
else:
    extension = CppExtension("doubler", ["doubler.cpp"])

setup(name="doubler", version="1.0", ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
