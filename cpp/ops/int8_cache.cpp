#include <limits>

#include "gpu/operations.h"
#include "ops/cache.h"
#include "ops/operation.h"

namespace mlx_paged {
namespace {

DenseStrides dense_strides(const mx::array& array) {
  return {stride(array, -4), stride(array, -3), stride(array, -2), stride(array, -1)};
}

void check_arguments(
    const Call& call, const mx::array& k, const mx::array& v, const mx::array& cache_kv) {
  call.expect_rank("k", k, 4, "[B, H, L, D]");
  call.expect_float("k", k);
  call.expect_same_type("v", v, "k", k);
  call.expect_agreement(v.shape() == k.shape(), "shape", "v", v, "k", k);
  call.expect_rank("cache_kv", cache_kv, 5, "[2, >= B, H, max_len, D]");
  if (cache_kv.dtype() != mx::uint8) {
    call.fail("cache_kv must be uint8, but is ", cache_kv.dtype());
  }
  const mx::Shape& room = cache_kv.shape();
  if (room[0] != 2 || room[1] < k.shape(0) || room[2] != k.shape(1) || room[3] < k.shape(2) ||
      room[4] != k.shape(3)) {
    call.fail(
        "cache_kv must have shape [2, >= B, H, >= L, D] for k of shape ", describe(k.shape()),
        ", but has shape ", describe(room));
  }
  if (const int pack = int(16 / k.itemsize());
      k.shape(3) == 0 || k.shape(3) % pack != 0 || k.shape(3) > kMaxHeadSize) {
    call.fail(
        "k must have a head size that is a multiple of ", pack, ", up to ", int(kMaxHeadSize),
        ", but has shape ", describe(k.shape()));
  }
  if (int64_t(room[3]) * room[4] > std::numeric_limits<int32_t>::max()) {
    call.fail("cache_kv must have fewer than 2^31 bytes per head, but has shape ", describe(room));
  }
}

// Takes k, v and the cache.
class WriteInt8Cache final : public Operation {
 public:
  using Operation::Operation;

  const char* name() const override { return "WriteInt8Cache"; }

 private:
  Outputs describe_outputs(const Arrays& inputs) const override {
    const Output scales{{inputs[0].shape(0), inputs[0].shape(1)}, mx::float32};
    return {alias(inputs, 2), scales, scales, scales, scales};
  }

  void check_replay(const Arrays& inputs) override {
    check_arguments(Call("write_int8_cache_kv", stream()), inputs[0], inputs[1], inputs[2]);
  }

  void evaluate(const Arrays& inputs, Arrays& outputs) override {
    const mx::array& k = inputs[0];
    const mx::array& v = inputs[1];
    mx::array& cache = outputs[0];
    const Int8CacheParams params{
        .k = dense_strides(k),
        .v = dense_strides(v),
        .cache = dense_strides(cache),
        .cache_half_stride = stride(cache, 0),
        .num_sequences = k.shape(0),
        .num_heads = k.shape(1),
        .num_tokens = k.shape(2),
        .head_dim = k.shape(3),
        .max_len = cache.shape(3)};
    run([&](gpu::Queue& queue) { gpu::write_int8_cache(queue, params, k, v, outputs); },
        [&] {
          const std::array<float*, 4> scales = {
              outputs[1].data<float>(), outputs[2].data<float>(), outputs[3].data<float>(),
              outputs[4].data<float>()};
          return std::bind(
              cpu::write_int8_cache, float_type(k), params, k.data<void>(), v.data<void>(),
              cache.data<uint8_t>(), scales);
        });
  }
};

} // namespace

Arrays write_int8_cache_kv(
    const Call& call, const mx::array& k, const mx::array& v, const mx::array& cache_kv) {
  check_arguments(call, k, v, cache_kv);
  return Operation::apply(
      std::make_shared<WriteInt8Cache>(call.stream()),
      {k, v, donate_or_copy(cache_kv, call.stream())});
}

} // namespace mlx_paged
