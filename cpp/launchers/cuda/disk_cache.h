// Strings that outlast the process, by key. Any number of processes may share a folder.

#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace mlx_paged::gpu {

// A failure of the file system is never an error: the value is just not kept, or not found.
class DiskCache {
 public:
  // The folder is `mlx-paged/<name>` in the user's cache.
  explicit DiskCache(const std::string& name);

  // Gives only what was written under this very key, and is still whole.
  std::optional<std::string> read(const std::string& key) const;

  void write(const std::string& key, const std::string& value) const;

 private:
  std::filesystem::path folder_; // empty if the user has no cache
};

} // namespace mlx_paged::gpu
