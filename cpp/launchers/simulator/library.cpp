#include "launchers/simulator/library.h"

#include <dlfcn.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <mutex>
#include <stdexcept>
#include <unordered_map>

#include "launchers/simulator/text.h"

namespace mlx_paged::simulator {

namespace nb = nanobind;

namespace {

template <typename Result, typename... Arguments>
Result call_toolchain(const char* function, const Arguments&... arguments) {
  nb::gil_scoped_acquire gil;
  try {
    nb::object toolchain = nb::module_::import_("mlx_paged._toolchain.simulator");
    return nb::cast<Result>(toolchain.attr(function)(arguments...));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) {
      throw; // an interrupt
    }
    throw std::runtime_error(text("[simulator] ", nb::str(error.value()).c_str()));
  }
}

std::string extension_path() {
  Dl_info info;
  dladdr(reinterpret_cast<void*>(extension_path), &info);
  return info.dli_fname;
}

} // namespace

const Library& Library::get(const std::string& source, bool checked) {
  static std::mutex mutex;
  static std::unordered_map<std::string, Library> libraries_by_mode[2];
  auto& libraries = libraries_by_mode[checked];

  std::unique_lock lock(mutex);
  if (auto found = libraries.find(source); found != libraries.end()) {
    return found->second;
  }
  // Waiting for the GIL under the lock could deadlock.
  lock.unlock();
  Library library(call_toolchain<std::string>("build", source, checked, extension_path()));
  lock.lock();
  return libraries.try_emplace(source, std::move(library)).first->second;
}

Library::Library(std::string path) : path_(std::move(path)) {
  void* handle = dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* kernel = handle ? dlsym(handle, "__msl_kernel") : nullptr;
  if (!kernel) {
    throw std::runtime_error(text("[simulator] Cannot load a compiled kernel: ", dlerror()));
  }
  kernel_ = *static_cast<void (**)()>(kernel);
  module_ = static_cast<const msl::Module*>(dlsym(handle, "__msl_module"));
}

ByteRange Library::image() const {
  return {uintptr_t(module_->image_begin), uintptr_t(module_->image_end)};
}

std::span<msl::FunctionConstant> Library::function_constants() const {
  return {module_->constants_begin, module_->constants_end};
}

std::vector<std::string> Library::source_lines(const void* caller) const {
  if (!image().holds(uintptr_t(caller), 0)) {
    return {};
  }
  // A return address lies just past its call.
  const uintptr_t offset = uintptr_t(caller) - 1 - image().begin;
  return call_toolchain<std::vector<std::string>>("source_lines", path_, offset);
}

} // namespace mlx_paged::simulator
