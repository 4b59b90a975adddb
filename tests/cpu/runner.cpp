// Makes one call to the CPU kernels, so that Python can test builds that it could not load.
//
//   runner FUNCTION [MODE] < request > reply
//
// A request is 64-bit integers and bytes: the function's first argument, the parameter struct's
// size and bytes, and then for each pointer the size of its memory (-1: null), its offset into it,
// and the bytes. The reply is each pointer's memory after the call.

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <string_view>
#include <thread>
#include <vector>

#include "cpu/kernels.h"

using namespace mlx_paged::cpu;

namespace {

std::atomic<size_t> largest_allocation = SIZE_MAX;

void require(bool condition, const char* what) {
  if (!condition) {
    std::fprintf(stderr, "runner: expected %s\n", what);
    std::exit(1);
  }
}

int64_t read_integer() {
  int64_t value;
  require(std::fread(&value, sizeof value, 1, stdin) == 1, "an integer");
  return value;
}

std::vector<char> read_bytes(size_t size) {
  std::vector<char> bytes(size);
  require(size == 0 || std::fread(bytes.data(), size, 1, stdin) == 1, "more bytes");
  return bytes;
}

// Memory that ends at an unreadable page, so that an overrun is a crash.
struct Buffer {
  char* start = nullptr;
  size_t size = 0;
  int64_t offset = 0;

  static Buffer copy_of(const char* bytes, size_t size, int64_t offset) {
    const size_t page = getpagesize();
    const size_t usable = (size + page - 1) / page * page;
    void* pages = mmap(nullptr, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    require(pages != MAP_FAILED, "enough memory");
    char* first = static_cast<char*>(pages) + page;
    mprotect(first, usable, PROT_READ | PROT_WRITE);
    std::copy_n(bytes, size, first + usable - size);
    return {first + usable - size, size, offset};
  }

  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(start + offset);
  }
};

struct Call {
  std::string_view function;
  int64_t first_argument = read_integer();
  std::vector<char> params = read_bytes(read_integer());
  std::vector<Buffer> buffers;

  explicit Call(std::string_view name) : function(name) {
    for (int64_t count = read_integer(); count > 0; --count) {
      const int64_t size = read_integer();
      const int64_t offset = read_integer();
      buffers.push_back(
          size < 0 ? Buffer{} : Buffer::copy_of(read_bytes(size).data(), size, offset));
    }
  }

  Call clone() const {
    Call copy = *this;
    for (Buffer& buffer : copy.buffers) {
      buffer = buffer.start ? Buffer::copy_of(buffer.start, buffer.size, buffer.offset) : buffer;
    }
    return copy;
  }

  template <class Params>
  const Params& as() const {
    require(params.size() == sizeof(Params), "a parameter struct of the right size");
    return *reinterpret_cast<const Params*>(params.data());
  }

  void run() const {
    const auto type = FloatType(first_argument);
    const std::vector<Buffer>& b = buffers;
    const auto attention = [&]() -> AttentionArrays {
      return {
          b[0],  b[1], b[2], b[3], b[4], b[5], b[6], b[7], {b[8], b[9], b[10], b[11], b[12], b[13]},
          b[14], b[15]};
    };
    if (function == "attend") {
      attend(type, as<AttentionParams>(), attention());
    } else if (function == "sum_masses") {
      sum_masses(type, as<ScoreParams>(), {attention(), b[16], b[17]});
    } else if (function == "score_index") {
      score_index(type, as<ScoreParams>(), {attention(), b[16], b[17]});
    } else if (function == "merge_states") {
      merge_states(type, as<MergeParams>(), b[0], b[1], b[2], b[3]);
    } else if (function == "store_tokens" || function == "gather_tokens") {
      (function == "store_tokens" ? store_tokens : gather_tokens)(
          type, as<TokenParams>(),
          {b[0], b[1], b[2], b[3], b[4], b[5], b[6], b[7], b[8], b[9], b[10]});
    } else if (function == "write_int8_cache") {
      write_int8_cache(type, as<Int8CacheParams>(), b[0], b[1], b[2], {b[3], b[4], b[5], b[6]});
    } else {
      require(function == "copy_blocks", "the name of a function");
      // A null source stands for the target itself.
      copy_blocks(first_argument, as<CopyParams>(), b[0].start ? b[0] : b[3], b[1], b[2], b[3]);
    }
  }

  bool has_same_memory(const Call& other) const {
    return std::equal(
        buffers.begin(), buffers.end(), other.buffers.begin(),
        [](Buffer a, Buffer b) { return std::equal(a.start, a.start + a.size, b.start); });
  }

  void reply() const {
    for (const Buffer& buffer : buffers) {
      require(
          buffer.size == 0 || std::fwrite(buffer.start, buffer.size, 1, stdout) == 1, "a reader");
    }
  }
};

// Several threads repeat the call at once, and must all get the bits of a call made alone.
void run_concurrently(const Call& call) {
  const Call before = call.clone();
  call.run();
  std::vector<std::thread> callers;
  for (int i = 0; i < 4; ++i) {
    callers.emplace_back([&] {
      for (int repeat = 0; repeat < 5; ++repeat) {
        const Call copy = before.clone();
        copy.run();
        require(copy.has_same_memory(call), "the same bits from every call");
      }
    });
  }
  for (std::thread& caller : callers) {
    caller.join();
  }
}

// The call is made in a child, forked while another thread is using the pool.
void run_after_fork(const Call& call) {
  call.clone().run();
  std::thread busy([copy = call.clone()] { copy.run(); });
  const pid_t child = fork();
  if (child == 0) {
    call.run();
    call.reply();
    std::exit(0);
  }
  busy.join();
  int status;
  require(waitpid(child, &status, 0) == child && status == 0, "the child to succeed");
}

} // namespace

// Replaced, so that memory can run out. The forms for arrays and std::nothrow call these.
void* operator new(size_t size, std::align_val_t alignment) {
  void* memory;
  if (size > largest_allocation || posix_memalign(&memory, size_t(alignment), size) != 0) {
    throw std::bad_alloc();
  }
  return memory;
}

void* operator new(size_t size) {
  return operator new(size, std::align_val_t{__STDCPP_DEFAULT_NEW_ALIGNMENT__});
}

void operator delete(void* memory, std::align_val_t) noexcept {
  std::free(memory);
}

void operator delete(void* memory) noexcept {
  std::free(memory);
}

int main(int argc, char** argv) {
  require(argc > 1, "the name of a function");
  const char* error = environment_error(); // before any kernel, as on importing the package
  if (std::string_view(argv[1]) == "settings") {
    std::printf("%s\n%d\n%s\n", instruction_set(), num_threads(), error ? error : "");
    return 0;
  }
  const Call call(argv[1]);
  const std::string_view mode = argc > 2 ? argv[2] : "";
  if (mode == "after_fork") {
    run_after_fork(call);
    return 0;
  }
  if (mode == "without_memory" || mode == "without_scratch") {
    largest_allocation = mode == "without_memory" ? 0 : 1 << 20; // a plan fits, a workspace not
  }
  mode == "concurrently" ? run_concurrently(call) : call.run();
  call.reply();
}
