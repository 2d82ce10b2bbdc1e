// A CUDA driver that runs nothing. It loads any kernel, and keeps what its last launch was given.
#include <cuda.h>
#include <string.h>

int launches, programs, watched;
unsigned long long arguments[16];
int sizes[16];

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction f, void** given, void** extra) {
  launches++;
  programs = config->gridDimX;
  for (int i = 0; i < watched; i++) {
    arguments[i] = 0;
    memcpy(&arguments[i], given[i], sizes[i]);
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice device) {
  *value = 48 * 1024;  // Shared memory is the one that matters, and every GPU has this much.
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction f) {
  *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute name, CUdeviceptr address) {
  *(CUdeviceptr*)value = address;
  return CUDA_SUCCESS;
}

#define GIVES(call, target, value) \
  CUresult call {                  \
    *target = value;               \
    return CUDA_SUCCESS;           \
  }
GIVES(cuCtxGetCurrent(CUcontext* context), context, (CUcontext)1)
GIVES(cuDeviceGet(CUdevice* device, int index), device, index)
GIVES(cuDriverGetVersion(int* version), version, 13000)
GIVES(cuModuleLoadData(CUmodule* module, const void* image), module, (CUmodule)1)
GIVES(cuModuleGetFunction(CUfunction* f, CUmodule module, const char* name), f, (CUfunction)1)

CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }
