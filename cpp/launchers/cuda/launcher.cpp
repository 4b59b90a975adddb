// Runs launches on MLX's CUDA back end.

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "gpu/launch.h"
#include "launchers/cuda/compiler.h"
#include "launchers/cuda/memory.h"
#include "mlx/backend/cuda/device.h"

namespace mlx_paged::gpu {
namespace {

constexpr int kMaxSlots = 31;
constexpr int kOldestArchitecture = 80; // the first with bfloat16 tensor cores
// The largest scratch that calls share. A call fills about half of its scratch, and more than half
// of this would not stay in L2. Small calls would also keep a larger one alive for as long as the
// stream is busy.
constexpr size_t kMostSharedBytes = 64 << 20;

void check(CUresult result) {
  if (result != CUDA_SUCCESS) {
    const char* message = "unknown error";
    cuGetErrorString(result, &message);
    throw std::runtime_error(std::string("[mlx_paged] CUDA: ") + message);
  }
}

// MLX keeps arrays of up to 8 bytes, such as one sequence's context_lens, in host memory. For every
// warp to read one over PCIe can take as long as the attention itself. So one whose contents are
// already final travels in place of its pointer.
bool travels_by_value(const Binding& binding) {
  const mx::array& array = binding.array;
  const auto* buffer = static_cast<const mx::cu::CudaBuffer*>(array.buffer().ptr());
  const mx::Strides& strides = array.strides();
  return binding.access == Access::read && array.status() == mx::array::Status::available &&
         buffer->device == -1 && buffer->size == sizeof(void*) &&
         std::all_of(strides.begin(), strides.end(), [](int64_t stride) { return stride >= 0; });
}

class CudaLauncher final : public Launcher {
 public:
  DeviceInfo device_info(mx::Stream stream) override {
    const std::lock_guard lock(mutex_);
    int& cores = cores_[stream.device.index];
    if (cores == 0) {
      CUdevice device = 0;
      check(cuDeviceGet(&device, mx::cu::device(stream.device).cuda_device()));
      check(cuDeviceGetAttribute(&cores, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
    }
    return {Vendor::nvidia, cores};
  }

  // Launch bounds make the compiler fit every kernel to its threads.
  int thread_limit(const Kernel& kernel, mx::Stream) override { return kernel.threads; }

  void launch(const Launch& launch, mx::Stream stream) override {
    mx::cu::CommandEncoder& encoder = mx::cu::get_command_encoder(stream);

    // A translated kernel has one argument per slot, and those left unbound are null.
    const void* pointers[kMaxSlots] = {};
    void* arguments[kMaxSlots];
    for (int slot = 0; slot < kMaxSlots; ++slot) {
      arguments[slot] = &pointers[slot];
    }
    arguments[kParamsSlot] = const_cast<std::byte*>(launch.params.data());
    uint32_t by_value = 0;
    for (const Binding& binding : launch.buffers) {
      const char* data = mx::gpu_ptr<char>(binding.array);
      if (travels_by_value(binding)) {
        by_value |= 1u << binding.slot;
        std::memcpy(&pointers[binding.slot], data, sizeof(void*) - binding.array.offset());
        continue;
      }
      pointers[binding.slot] = data;
      if (binding.access == Access::read) {
        encoder.set_input_array(binding.array);
      } else {
        encoder.set_output_array(binding.array);
      }
    }
    encoder.add_kernel_node_raw(
        function_for(launch.kernel, by_value, stream),
        dim3(launch.grid[0], launch.grid[1], launch.grid[2]), dim3(launch.kernel.threads),
        /*cluster_dim=*/{}, launch.kernel.staged_bytes, arguments);
  }

  void allocate(mx::array& array, mx::Stream stream) override {
    if (!allocate_on_device(array, stream)) {
      Launcher::allocate(array, stream);
    }
  }

  // Each new buffer would be written back to memory in the midst of the next call's reads, which
  // costs 5 us a megabyte on an H200. One that is used again stays in L2.
  void allocate_shared(mx::array& array, mx::Stream stream) override {
    if (array.nbytes() > kMostSharedBytes) {
      return allocate(array, stream);
    }
    const std::lock_guard lock(mutex_);
    std::shared_ptr<mx::array> shared = shared_[stream.index].lock();
    if (shared && shared->nbytes() >= array.nbytes()) {
      array.copy_shared_buffer(*shared, array.strides(), shared->flags(), array.size());
    } else {
      allocate(array, stream);
      shared_[stream.index] = shared = std::make_shared<mx::array>(array);
    }
    mx::cu::get_command_encoder(stream).add_completed_handler([shared] {});
  }

  void keep_alive(const mx::array& scratch, mx::Stream stream) override {
    mx::cu::get_command_encoder(stream).add_temporary(scratch);
  }

 private:
  CUfunction function_for(const Kernel& kernel, uint32_t by_value, mx::Stream stream) {
    mx::cu::Device& device = mx::cu::device(stream.device);
    const std::lock_guard lock(mutex_);
    CUfunction& function = functions_[kernel][{device.cuda_device(), by_value}];
    if (function == nullptr) {
      function = load(kernel, by_value, device);
    }
    return function;
  }

  static CUfunction load(const Kernel& kernel, uint32_t by_value, mx::cu::Device& device) {
    const int architecture =
        device.compute_capability_major() * 10 + device.compute_capability_minor();
    if (architecture < kOldestArchitecture) {
      throw std::runtime_error(
          "[mlx_paged] The kernels need compute capability 8.0 or later, but this GPU is sm_" +
          std::to_string(architecture) + ".");
    }
    const Cubin cubin = compile_cuda(kernel, by_value, architecture);
    device.make_current();
    CUmodule module = nullptr; // stays loaded for the life of the process
    check(cuModuleLoadData(&module, cubin.image.data()));
    CUfunction function = nullptr;
    check(cuModuleGetFunction(&function, module, cubin.entry.c_str()));
    if (kernel.staged_bytes > 0) {
      check(cuFuncSetAttribute(
          function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.staged_bytes));
    }
    return function;
  }

  std::mutex mutex_;
  std::map<int, int> cores_;                       // by device
  std::map<int, std::weak_ptr<mx::array>> shared_; // by stream, while it has work that uses it
  // By kernel, and then by device and the slots that travel by value.
  std::unordered_map<Kernel, std::map<std::pair<int, uint32_t>, CUfunction>> functions_;
};

} // namespace

Launcher& native_launcher() {
  static CudaLauncher launcher;
  return launcher;
}

} // namespace mlx_paged::gpu
