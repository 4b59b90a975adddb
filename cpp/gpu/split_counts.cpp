#include <algorithm>

#include "gpu/operations.h"

namespace mlx_paged::gpu {

void count_splits(
    Queue& queue,
    const SplitCountParams& params,
    const std::vector<mx::array>& lengths,
    const mx::array& splits) {
  const Kernel kernel = queue.fit(kDefaultThreads, [&](int threads) {
    return simple_kernel("plan/split_counts.h", "prepare_varlen_num_blocks", threads, {});
  });
  Buffers buffers;
  for (const mx::array& length : lengths) {
    buffers.read(length);
  }
  queue.launch(kernel, params, buffers.write(splits), std::min(params.batch_size, 1));
}

} // namespace mlx_paged::gpu
