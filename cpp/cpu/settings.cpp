// Chooses the instruction set and the thread count, from the machine and the environment.

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sched.h>
#endif

#include "cpu/isa/isa.h"
#include "cpu/kernels.h"
#include "environment.h"

namespace mlx_paged::cpu {
namespace {

constexpr int kMaxThreads = 1024;

// Best first.
std::vector<const Isa*> supported_isas() {
#ifdef __x86_64__
  std::vector<const Isa*> isas{&kBaseline};
  // Every processor with these two has F16C, which older clangs cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    isas.insert(isas.begin(), &kAvx2);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      isas.insert(isas.begin(), &kAvx512);
    }
  }
  return isas;
#else
  return {&kNeon};
#endif
}

int usable_cores() {
  int64_t cores = std::thread::hardware_concurrency();
#ifdef __linux__
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    cores = CPU_COUNT(&allowed);
  }
  // A container may see every core of its host, and be granted the time of only a few.
  if (std::FILE* file = std::fopen("/sys/fs/cgroup/cpu.max", "r")) {
    if (long quota, period; std::fscanf(file, "%ld %ld", &quota, &period) == 2 && period > 0) {
      cores = std::min<int64_t>(cores, (quota + period - 1) / period);
    }
    std::fclose(file);
  }
#endif
  return std::clamp<int64_t>(cores, 1, kMaxThreads);
}

class Settings {
 public:
  Settings() : isa(read_isa("MLX_PAGED_CPU_ISA")), threads(read_threads("MLX_PAGED_NUM_THREADS")) {}

  std::string error;
  const Isa& isa;
  const int threads;

 private:
  const Isa& read_isa(const char* name) {
    const std::string_view requested = environment::text(name);
    const std::vector<const Isa*> isas = supported_isas();
    std::string choices;
    for (const Isa* candidate : isas) {
      if (requested.empty() || requested == candidate->name) {
        return *candidate;
      }
      choices += (choices.empty() ? "" : ", ") + std::string(candidate->name);
    }
    reject(name, "an instruction set of this processor (" + choices + ")");
    return *isas.front();
  }

  int read_threads(const char* name) {
    const std::string_view requested = environment::text(name);
    if (!requested.empty()) {
      int count = 0;
      const char* end = requested.data() + requested.size();
      if (std::from_chars(requested.data(), end, count).ptr == end && count >= 1 &&
          count <= kMaxThreads) {
        return count;
      }
      reject(name, "a whole number from 1 to " + std::to_string(kMaxThreads));
    }
    return usable_cores();
  }

  void reject(const char* name, const std::string& expected) {
    error += error.empty() ? "" : " ";
    error += environment::complaint(name, expected);
  }
};

// Never destroyed, since a stream may still be at work while the process exits.
const Settings& settings() {
  static const Settings* instance = new Settings;
  return *instance;
}

} // namespace

const Isa& active_isa() {
  return settings().isa;
}

const char* instruction_set() {
  return active_isa().name;
}

int num_threads() {
  return settings().threads;
}

const char* environment_error() {
  return settings().error.empty() ? nullptr : settings().error.c_str();
}

} // namespace mlx_paged::cpu
