#include "launchers/simulator/races.h"

#include <algorithm>

namespace mlx_paged::simulator {

void RaceDetector::forget() {
  pages_.clear();
  last_page_number_ = 0;
}

bool RaceDetector::was_written(uintptr_t address, size_t size) {
  for (size_t i = 0; i < size; ++i) {
    if (history(address + i).write.time == 0) {
      return false;
    }
  }
  return true;
}

std::optional<Conflict> RaceDetector::record(
    uintptr_t address, size_t size, bool is_write, int thread) {
  if (pages_.size() > kMaxPages) {
    forget();
  }
  for (size_t i = 0; i < size; ++i) {
    History& byte = history(address + i);
    if (!precedes(byte.write, thread)) {
      return Conflict{byte.write.thread, true, byte.write.time >= threadgroup_begin_};
    }
    if (!is_write) {
      byte.reads = with_read(byte.reads, thread);
    } else if (precedes(byte.reads, thread)) {
      byte = {.write = {clock_, uint16_t(thread), Scope::thread}, .reads = {}};
    } else {
      return Conflict{byte.reads.thread, false, byte.reads.time >= threadgroup_begin_};
    }
  }
  return std::nullopt;
}

RaceDetector::History& RaceDetector::history(uintptr_t address) {
  if (const uintptr_t number = address / kPageBytes; number != last_page_number_) {
    last_page_number_ = number;
    last_page_ = &pages_[number];
  }
  return (*last_page_)[address % kPageBytes];
}

bool RaceDetector::precedes(Access access, int thread) const {
  if (access.time < threadgroup_fence_) {
    // Nothing orders one threadgroup after another.
    return access.time == 0 || access.time >= threadgroup_begin_;
  }
  const int simdgroup = thread / kSimdSize;
  if (access.scope == Scope::threadgroup || access.thread / kSimdSize != simdgroup) {
    return false;
  }
  return access.time < simdgroup_fences_[simdgroup] ||
         (access.scope == Scope::thread && access.thread == thread);
}

RaceDetector::Access RaceDetector::with_read(Access reads, int thread) const {
  if (precedes(reads, thread)) {
    return {clock_, uint16_t(thread), Scope::thread};
  }
  if (reads.time < threadgroup_begin_) {
    return reads; // they race with every later write already
  }
  const bool same_simdgroup = reads.thread / kSimdSize == thread / kSimdSize;
  const Scope scope = std::max(reads.scope, same_simdgroup ? Scope::simdgroup : Scope::threadgroup);
  return {clock_, reads.thread, scope};
}

} // namespace mlx_paged::simulator
