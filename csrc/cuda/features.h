// Which features the kernels use on a GPU: those that both the device and the code loaded on it have.
#pragma once

#include "core/base.h"
#include "core/device_caps.h"

namespace fi::cuda {

// The device's attributes, in bytes where they are sizes.
struct Device {
  int multiprocessors, shared_per_multiprocessor, shared_per_block, l2_bytes;
};

// What the driver loaded of the kernels that every GPU runs. 90 stands for compute capability 9.0.
struct LoadedCode {
  int ptx;      // What they were compiled for: a tenth of their __CUDA_ARCH__.
  int binary;   // What that was assembled for, by the build or by the driver.
  bool sm_90a;  // Whether the build has the kernels of the sm90 folders too.
};

// Code from before 9.0 has no PDL wait and no cluster barrier, on whatever GPU it runs. It also keeps to
// Ada's shared memory, so that an H100 can test all of its launches.
constexpr DeviceCaps caps_of(const Device& device, const LoadedCode& code) {
  const bool from_90 = code.ptx >= 90;
  return {.multiprocessors = device.multiprocessors,
          .shared_per_multiprocessor = device.shared_per_multiprocessor,
          .shared_per_block = from_90 ? device.shared_per_block : kPortableSharedBytes,
          .l2_bytes = device.l2_bytes,
          .pdl = from_90,
          .clusters = from_90,
          .wgmma = code.sm_90a && code.binary == 90};
}

}  // namespace fi::cuda
