#include "launchers/cuda/compiler.h"

#include <nvrtc.h>

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <vector>

#include "gpu/sources.h"
#include "launchers/cuda/disk_cache.h"

namespace mlx_paged::gpu {
namespace {

constexpr int kCoreRegisters = 64 << 10;

using Options = std::vector<const char*>;

void check(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) {
    throw std::runtime_error(std::string("[mlx_paged] NVRTC: ") + nvrtcGetErrorString(result));
  }
}

std::string compile_log(nvrtcProgram program) {
  size_t size = 0;
  check(nvrtcGetProgramLogSize(program, &size));
  std::string log(size, '\0');
  check(nvrtcGetProgramLog(program, log.data()));
  return log;
}

Cubin compile(const Kernel& kernel, const std::string& source, const Options& options) {
  nvrtcProgram program = nullptr;
  check(nvrtcCreateProgram(&program, source.c_str(), "kernel.cu", 0, nullptr, nullptr));
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(
      &program, nvrtcDestroyProgram);

  const std::string name = kernel.template_id();
  check(nvrtcAddNameExpression(program, name.c_str()));
  if (nvrtcCompileProgram(program, options.size(), options.data()) != NVRTC_SUCCESS) {
    throw std::runtime_error(
        "[mlx_paged] Cannot compile " + kernel.host_name() + ":\n" + compile_log(program));
  }

  const char* entry = nullptr;
  check(nvrtcGetLoweredName(program, name.c_str(), &entry));
  size_t size = 0;
  check(nvrtcGetCUBINSize(program, &size));
  Cubin cubin{std::string(size, '\0'), entry};
  check(nvrtcGetCUBIN(program, cubin.image.data()));
  return cubin;
}

// All that the result of `compile` depends on.
std::string cache_key(const Kernel& kernel, const std::string& source, const Options& options) {
  int major = 0, minor = 0;
  check(nvrtcVersion(&major, &minor));
  std::string key = "NVRTC " + std::to_string(major) + "." + std::to_string(minor);
  for (const char* option : options) {
    key += std::string(" ") + option;
  }
  return key + "\n" + kernel.template_id() + "\n" + source;
}

} // namespace

Cubin compile_cuda(const Kernel& kernel, uint32_t slots_by_value, int architecture) {
  std::string source = "#define SLOTS_BY_VALUE " + std::to_string(slots_by_value) + "\n";
  const int registers = kernel.most_registers * kernel.threads;
  const int resident = std::max(kernel.resident, registers > 0 ? kCoreRegisters / registers : 1);
  if (resident > 1) {
    source += "#define MSL_LAUNCH_BOUNDS(threads) __launch_bounds__(threads, " +
              std::to_string(resident) + ")\n";
  }
  if (kernel.staged_bytes > 0) {
    source += "#define THREADGROUP_BYTES " + std::to_string(kernel.staged_bytes) + "\n";
  }
  if (kernel.reads_once) {
    source += "#define READS_ONCE\n";
  }
  for (const FunctionConstant& constant : kernel.constants) {
    source += "#define FUNCTION_CONSTANT_" + std::to_string(constant.index) + " " +
              std::to_string(constant.value) + "\n";
  }
  source += cuda_source(kernel.header);

  const std::string target = "--gpu-architecture=sm_" + std::to_string(architecture);
  const Options options = {"-std=c++17", "-default-device", target.c_str()};

  // A stored kernel is its entry's name, a newline, and its image.
  const DiskCache cache("cuda");
  const std::string key = cache_key(kernel, source, options);
  if (const std::optional<std::string> stored = cache.read(key)) {
    const size_t name_end = stored->find('\n');
    return {stored->substr(name_end + 1), stored->substr(0, name_end)};
  }
  Cubin cubin = compile(kernel, source, options);
  cache.write(key, cubin.entry + "\n" + cubin.image);
  return cubin;
}

} // namespace mlx_paged::gpu
