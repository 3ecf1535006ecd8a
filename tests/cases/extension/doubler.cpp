// This leaves out torch/extension.h, which takes five times as long to compile.
#include <ATen/core/Tensor.h>
#include <Python.h>
#include <torch/library.h>

void twice_on_gpu(float* values, int count);

at::Tensor twice(const at::Tensor& input) {
  TORCH_CHECK(input.scalar_type() == at::kFloat, "twice takes float32");
  at::Tensor output = input.contiguous().clone();
#ifdef WITH_CUDA
  if (output.is_cuda()) {
    twice_on_gpu(output.data_ptr<float>(), output.numel());
    return output;
  }
#endif
  return output.mul_(2);
}

TORCH_LIBRARY(doubler, library) { library.def("twice", twice); }

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "doubler", nullptr, -1, nullptr};
PyMODINIT_FUNC PyInit_doubler() { return PyModule_Create(&definition); }
