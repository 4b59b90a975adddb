#include "launchers/metal/core_count.h"

#include <CoreFoundation/CoreFoundation.h>
#include <IOKit/IOKitLib.h>

namespace mlx_paged::gpu {

int apple_gpu_cores() {
  // Virtual machines have no AGXAccelerator.
  constexpr int kTypicalCores = 10;
  const io_service_t gpu =
      IOServiceGetMatchingService(MACH_PORT_NULL, IOServiceMatching("AGXAccelerator"));
  if (gpu == IO_OBJECT_NULL) {
    return kTypicalCores;
  }
  const CFTypeRef property =
      IORegistryEntryCreateCFProperty(gpu, CFSTR("gpu-core-count"), kCFAllocatorDefault, 0);
  IOObjectRelease(gpu);
  int cores = 0;
  if (property != nullptr) {
    if (CFGetTypeID(property) == CFNumberGetTypeID()) {
      CFNumberGetValue(static_cast<CFNumberRef>(property), kCFNumberIntType, &cores);
    }
    CFRelease(property);
  }
  return cores > 0 ? cores : kTypicalCores;
}

} // namespace mlx_paged::gpu
