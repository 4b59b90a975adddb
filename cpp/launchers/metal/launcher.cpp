// Runs launches on Metal, through MLX's library cache and command encoder.

#include <mutex>
#include <unordered_map>

#include "gpu/launch.h"
#include "gpu/sources.h"
#include "launchers/metal/core_count.h"
#include "mlx/backend/metal/device.h"

namespace mlx_paged::gpu {
namespace {

MTL::ComputePipelineState* compile(const Kernel& kernel, mx::Stream stream) {
  mx::metal::Device& device = mx::metal::device(stream.device);
  // Libraries share one cache with MLX and other extensions.
  MTL::Library* library = device.get_library("mlx_paged_" + kernel.host_name(), [&kernel] {
    return std::string(metal_source(kernel.header)) + kernel.instantiation();
  });

  // Metal reads a bool constant from the value's first byte, which is its lowest.
  mx::metal::MTLFCList constants;
  for (const FunctionConstant& constant : kernel.constants) {
    const MTL::DataType type = constant.is_bool ? MTL::DataTypeBool : MTL::DataTypeInt;
    constants.emplace_back(&constant.value, type, constant.index);
  }
  return device.get_kernel(kernel.host_name(), library, kernel.pipeline_name(), constants);
}

class MetalLauncher final : public Launcher {
 public:
  DeviceInfo device_info(mx::Stream) override {
    static const int cores = apple_gpu_cores();
    return {Vendor::apple, cores};
  }

  int thread_limit(const Kernel& kernel, mx::Stream stream) override {
    return int(pipeline_for(kernel, stream)->maxTotalThreadsPerThreadgroup());
  }

  void launch(const Launch& launch, mx::Stream stream) override {
    MTL::ComputePipelineState* pipeline = pipeline_for(launch.kernel, stream);
    mx::metal::CommandEncoder& encoder = mx::metal::get_command_encoder(stream);
    encoder.set_compute_pipeline_state(pipeline);
    encoder.set_bytes(launch.params.data(), int(launch.params.size()), kParamsSlot);
    for (const Binding& binding : launch.buffers) {
      encoder.set_input_array(binding.array, binding.slot);
      if (binding.access != Access::read) {
        encoder.register_output_array(binding.array);
      }
    }
    encoder.dispatch_threadgroups(
        MTL::Size(launch.grid[0], launch.grid[1], launch.grid[2]),
        MTL::Size(launch.kernel.threads, 1, 1));
  }

  void keep_alive(const mx::array& scratch, mx::Stream stream) override {
    mx::metal::get_command_encoder(stream).add_temporary(scratch);
  }

 private:
  // MLX owns the pipelines, but finds them only by names that are slow to make.
  MTL::ComputePipelineState* pipeline_for(const Kernel& kernel, mx::Stream stream) {
    const std::lock_guard lock(mutex_);
    MTL::ComputePipelineState*& pipeline = pipelines_[kernel];
    if (pipeline == nullptr) {
      pipeline = compile(kernel, stream);
    }
    return pipeline;
  }

  std::mutex mutex_;
  std::unordered_map<Kernel, MTL::ComputePipelineState*> pipelines_;
};

} // namespace

Launcher& native_launcher() {
  static MetalLauncher launcher;
  return launcher;
}

} // namespace mlx_paged::gpu
