// The only allocator that MLX exports gives managed memory. It faults on first touch, and to reuse
// a cached device buffer it first copies that to the host and waits. MLX's own primitives have a
// better one, so one of them allocates for us: a conversion reserves its input's `data_size`
// elements, and launches nothing for an input whose `size` is 0.

#include "launchers/cuda/memory.h"

#include <algorithm>

#include "mlx/ops.h"
#include "mlx/primitives.h"

namespace mlx_paged::gpu {

bool allocate_on_device(mx::array& array, mx::Stream stream) {
  const size_t bytes = array.nbytes();
  if (bytes == 0) {
    return false;
  }
  mx::array request(mx::Shape{0}, mx::int8, nullptr, {});
  request.set_data(
      mx::allocator::Data(mx::allocator::Buffer(nullptr), nullptr), bytes, {1},
      {.contiguous = true, .row_contiguous = true, .col_contiguous = true});
  std::vector<mx::array> granted = {mx::astype(request, mx::uint8, stream)};
  granted[0].primitive().eval_gpu({request}, granted);
  if (!granted[0].data_shared_ptr() || granted[0].buffer_size() < bytes) {
    return false;
  }

  const mx::Shape& shape = array.shape();
  const bool is_line = std::count_if(shape.begin(), shape.end(), [](int n) { return n > 1; }) <= 1;
  array.copy_shared_buffer(
      granted[0], array.strides(),
      {.contiguous = true, .row_contiguous = true, .col_contiguous = is_line}, array.size());
  return true;
}

} // namespace mlx_paged::gpu
