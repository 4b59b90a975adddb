// Kernels run on the evaluating thread, not as a task of the stream: MLX can lose what a task
// throws, while an error from eval_cpu always reaches the caller of mx.eval.

#include "launchers/simulator/launcher.h"

#include <algorithm>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "environment.h"
#include "gpu/sources.h"
#include "launchers/simulator/dispatch.h"
#include "launchers/simulator/library.h"
#include "launchers/simulator/staging.h"
#include "launchers/simulator/text.h"

namespace mlx_paged::simulator {

namespace {

// Few enough that short contexts are split too.
constexpr int kUsualCores = 10;

int max_threads() {
  return std::min(
      environment::positive_integer("MLX_PAGED_SIMULATE_MAX_THREADS").value_or(kMaxThreads),
      kMaxThreads);
}

const Library& library_of(const std::string& source) {
  const bool checked = !environment::flag("MLX_PAGED_SIMULATE_UNCHECKED");
  return Library::get(source, checked);
}

template <typename... Parts>
[[noreturn]] void fail(const gpu::Kernel& kernel, const Parts&... parts) {
  throw std::runtime_error(text("[simulator] ", kernel.host_name(), ": ", parts...));
}

// What Metal would refuse, or silently skip.
void validate(const gpu::Launch& launch) {
  const gpu::Kernel& kernel = launch.kernel;
  if (kernel.threads < 1 || kernel.threads > max_threads()) {
    fail(kernel, "the launch has ", kernel.threads, " threads; the limit is ", max_threads());
  }
  if (std::ranges::count(launch.grid, 0u)) {
    fail(kernel, "the grid is empty");
  }
  if (const size_t size = launch.params.size(); size > kMaxParamsBytes) {
    fail(kernel, "the params take ", size, " bytes; the limit is ", kMaxParamsBytes);
  }
  std::array<bool, kBufferSlots> is_set = {};
  is_set[gpu::kParamsSlot] = !launch.params.empty();
  for (const gpu::Binding& binding : launch.buffers) {
    if (binding.slot < 0 || binding.slot >= kBufferSlots) {
      fail(kernel, "Metal has no buffer ", binding.slot);
    }
    if (std::exchange(is_set[binding.slot], true)) {
      fail(kernel, "the launch sets buffer ", binding.slot, " twice");
    }
  }
}

void set_function_constants(const Library& library, const gpu::Kernel& kernel) {
  for (msl::FunctionConstant& used : library.function_constants()) {
    const auto set = std::ranges::find(kernel.constants, used.index, &gpu::FunctionConstant::index);
    if (set == kernel.constants.end() || set->is_bool != used.is_bool) {
      fail(
          kernel, "uses function constant ", used.index, " ('", used.name,
          "'), which the launch did not set to ", used.is_bool ? "a bool" : "an int");
    }
    used.bool_value = set->value != 0;
    used.int_value = set->value;
  }
}

std::string describe(const Fault& fault, const Library& library) {
  const auto [x, y, z] = fault.threadgroup;
  std::string report =
      text("thread ", fault.thread, " of threadgroup (", x, ", ", y, ", ", z, ") ", fault.message);
  auto add_lines = [&](const char* label, const void* caller) {
    for (const std::string& line : library.source_lines(caller)) {
      report += text("\n  ", std::exchange(label, "  from"), " ", line);
    }
  };
  add_lines("at", fault.caller);
  add_lines("the other at", fault.other_caller);
  return report;
}

class SimulatorLauncher final : public gpu::Launcher {
 public:
  gpu::DeviceInfo device_info(mx::Stream) override {
    return {
        gpu::Vendor::apple,
        environment::positive_integer("MLX_PAGED_SIMULATE_CORES").value_or(kUsualCores)};
  }

  // The limit does not depend on the code, so compiling can wait for a launch.
  int thread_limit(const gpu::Kernel&, mx::Stream) override { return max_threads(); }

  void launch(const gpu::Launch& launch, mx::Stream stream) override {
    const std::string source(gpu::simulator_source(launch.kernel.header));
    simulate(source + launch.kernel.instantiation(), launch, stream);
  }

  // Every launch so far has run already.
  void keep_alive(const mx::array&, mx::Stream) override {}
};

} // namespace

void simulate(const std::string& source, const gpu::Launch& launch, mx::Stream stream) {
  validate(launch);
  const gpu::Kernel& kernel = launch.kernel;
  const Library& library = library_of(source);
  mx::synchronize(stream);
  const Staging staging(launch);
  Memory memory(
      staging.buffers(), library.image(),
      /*allow_device_races=*/!environment::flag("MLX_PAGED_SIMULATE_DEVICE_RACES"));

  // The stacks, and each library's function constants, exist once.
  static std::mutex mutex;
  std::unique_lock lock(mutex);
  set_function_constants(library, kernel);
  const auto fault = Dispatch(library.kernel(), launch.grid, kernel.threads, memory).run();
  lock.unlock();

  if (fault) {
    fail(kernel, describe(*fault, library));
  }
  staging.write_back();
}

} // namespace mlx_paged::simulator

mlx_paged::gpu::Launcher& mlx_paged::gpu::simulator_launcher() {
  static simulator::SimulatorLauncher launcher;
  return launcher;
}
