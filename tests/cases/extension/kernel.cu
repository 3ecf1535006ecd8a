#include <cassert>
#include <cublas_v2.h>

namespace {
__global__ void twice_kernel(float* values, int count) {
  int index = blockIdx.x * blockDim.x + threadIdx.x;
  assert(count > 0);
  if (index < count) values[index] *= 2;
}
}

void twice_on_gpu(float* values, int count) { twice_kernel<<<(count + 255) / 256, 256>>>(values, count); }
