#include "cuda/launch.h"

#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <mutex>
#include <stdexcept>
#include <string>

#include "cuda/features.h"
#include "cuda/tma.h"

namespace fi::cuda {
namespace {

constexpr int kMaxDevices = 64;

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  std::string message = std::string("torch_fi_ops: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message +=
        " (the kernels need compute capability 8.0 or newer, and a build whose TORCH_CUDA_ARCH_LIST has this "
        "GPU)";
  }
  throw std::runtime_error(message);
}

int attribute(cudaDeviceAttr name, int device) {
  int value;
  check(cudaDeviceGetAttribute(&value, name, device));
  return value;
}

// The library does not link the driver, so that it loads on a machine without one.
template <class Function>
Function driver_function(const char* name) {
  void* function;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
  return reinterpret_cast<Function>(function);
}

// Keeps the caller's context, which may be a green one, if it is on `device`. Otherwise the device's primary
// context is current for the guard's lifetime.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) {
    static const auto get_context = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
    int current = -1;
    if (get_context(&previous_) == CUDA_SUCCESS && previous_) check(cudaGetDevice(&current));
    switched_ = current != device;
    if (switched_) check(cudaSetDevice(device));
  }
  ~DeviceGuard() {
    if (switched_) set_context_(previous_);
  }

 private:
  static PFN_cuCtxSetCurrent_v4000 context_setter() {
    static const auto function = driver_function<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent");
    return function;
  }

  const PFN_cuCtxSetCurrent_v4000 set_context_ = context_setter();
  CUcontext previous_ = nullptr;
  bool switched_;
};

// Never launched. It is built for the same targets as the kernels that every GPU runs.
__global__ void probe_kernel() {}

LoadedCode loaded_code(int device) {
  const DeviceGuard guard(device);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, probe_kernel));
  return {attributes.ptxVersion, attributes.binaryVersion, kWithHopper};
}

// Unlike cudaFuncSetAttribute, this holds for every context on the device.
void prepare(const void* function, int device) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, function));
  cudaKernel_t kernel;
  check(cudaGetKernel(&kernel, function));
  const auto set = [&](cudaFuncAttribute name, int value) {
    check(cudaKernelSetAttributeForDevice(kernel, name, value, device));
  };
  const DeviceCaps& caps = device_caps(device);
  set(cudaFuncAttributeMaxDynamicSharedMemorySize, caps.shared_per_block - attributes.sharedSizeBytes);
  if (caps.clusters) set(cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
}

}  // namespace

const DeviceCaps& device_caps(int device) {
  static DeviceCaps known[kMaxDevices];
  static std::once_flag looked_up[kMaxDevices];
  if (device >= kMaxDevices) throw std::invalid_argument("torch_fi_ops: only the first 64 GPUs can be used");
  std::call_once(looked_up[device], [&] {
    known[device] = caps_of({attribute(cudaDevAttrMultiProcessorCount, device),
                             attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device),
                             attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
                             attribute(cudaDevAttrL2CacheSize, device)},
                            loaded_code(device));
  });
  return known[device];
}

CUtensorMap tensor_map(const void* data, std::initializer_list<Axis> axes, Gpu gpu) {
  static const auto encode = driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  cuuint64_t sizes[5], strides[5];
  cuuint32_t box[5], steps[5];
  int rank = 0;
  for (const Axis& axis : axes) {
    sizes[rank] = axis.size, strides[rank] = axis.size == 1 ? 16 : axis.stride;
    box[rank] = axis.box, steps[rank++] = 1;
  }
  const DeviceGuard guard(gpu.index);  // A new thread has no context yet, and the driver wants one.
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(data), sizes, strides + 1, box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("torch_fi_ops: no tensor map, error " + std::to_string(status));
  return map;
}

void launch_kernel(const void* kernel, std::atomic<uint64_t>& prepared, const Grid& grid, Gpu gpu,
                   void** arguments) {
  const DeviceCaps& device = device_caps(gpu.index);
  const DeviceGuard guard(gpu.index);
  if (const uint64_t bit = uint64_t{1} << gpu.index; !(prepared.load() & bit)) {
    prepare(kernel, gpu.index);
    prepared |= bit;
  }
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = device.pdl;
  attributes[1].val.clusterDim = {unsigned(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{dim3(grid.blocks),        dim3(grid.threads), size_t(grid.shared_bytes),
                                  cudaStream_t(gpu.stream), attributes,         grid.cluster > 1 ? 2u : 1u};
  check(cudaLaunchKernelExC(&config, kernel, arguments));
}

// For `python -m torch_fi_ops`: the code that a GPU runs and its features, or the reason that it runs none.
extern "C" __attribute__((visibility("default"))) const char* fi_loaded_code(int device) {
  static thread_local std::string text;
  try {
    const DeviceCaps& caps = device_caps(device);
    const LoadedCode code = loaded_code(device);
    const auto feature = [](const char* name, bool on) {
      return std::string(", ") + name + (on ? " on" : " off");
    };
    const char* suffix = caps.wgmma ? "a" : "";
    text = "sm_" + std::to_string(code.binary) + suffix + " from compute_" + std::to_string(code.ptx) +
           suffix + ": " + std::to_string(caps.shared_per_block >> 10) + " KB of shared memory" +
           feature("PDL", caps.pdl) + feature("clusters", caps.clusters) +
           feature("TMA and wgmma", caps.wgmma);
  } catch (const std::exception& error) {
    text = error.what();
  }
  return text.c_str();
}

}  // namespace fi::cuda
