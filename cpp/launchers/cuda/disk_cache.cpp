#include "launchers/cuda/disk_cache.h"

#include <fstream>
#include <random>
#include <sstream>
#include <string_view>

#include "environment.h"

namespace mlx_paged::gpu {
namespace {

namespace fs = std::filesystem;

std::string digest(std::string_view text) {
  return std::to_string(std::hash<std::string_view>()(text));
}

// A file is this, and then the value. It holds the whole key, since two keys may share a file name.
std::string preamble(const std::string& key, std::string_view value) {
  return std::to_string(key.size()) + " " + digest(value) + "\n" + key;
}

} // namespace

DiskCache::DiskCache(const std::string& name) {
  if (const fs::path root = environment::text("XDG_CACHE_HOME"); !root.empty()) {
    folder_ = root / "mlx-paged" / name;
  } else if (const fs::path home = environment::text("HOME"); !home.empty()) {
    folder_ = home / ".cache" / "mlx-paged" / name;
  }
}

std::optional<std::string> DiskCache::read(const std::string& key) const {
  if (folder_.empty()) {
    return std::nullopt;
  }
  std::ostringstream buffer;
  buffer << std::ifstream(folder_ / digest(key), std::ios::binary).rdbuf();
  const std::string contents = buffer.str();
  const size_t line_end = contents.find('\n');
  if (line_end == std::string::npos || contents.size() - line_end <= key.size()) {
    return std::nullopt;
  }
  const size_t start = line_end + 1 + key.size();
  std::string value = contents.substr(start);
  if (contents.compare(0, start, preamble(key, value)) != 0) {
    return std::nullopt;
  }
  return value;
}

void DiskCache::write(const std::string& key, const std::string& value) const {
  if (folder_.empty()) {
    return;
  }
  std::error_code ignored;
  fs::create_directories(folder_, ignored);
  // Written under a name of its own and then renamed, so that no reader sees half a file.
  const std::string name = digest(key);
  const fs::path partial = folder_ / (name + "." + std::to_string(std::random_device()()));
  std::ofstream file(partial, std::ios::binary);
  file << preamble(key, value) << value;
  file.close();
  if (file) {
    fs::rename(partial, folder_ / name, ignored);
  }
  fs::remove(partial, ignored);
}

} // namespace mlx_paged::gpu
