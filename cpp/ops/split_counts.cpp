#include "ops/split_counts.h"

#include "gpu/operations.h"
#include "metal/shared/split_rule.h"
#include "mlx/ops.h"
#include "ops/operation.h"

namespace mlx_paged {
namespace {

using Ints = const int32_t*;

void count_on_cpu(
    const SplitCountParams& params, Ints q, Ints k, Ints k_new, Ints leftpad, int32_t* splits) {
  int64_t units = 0;
  for (int s = 0; s < params.batch_size; ++s) {
    units += total_units(varlen_workload(&params, q, k, k_new, leftpad, s));
  }
  const int units_per_part = units_per_core(float(units), params.heads, params.num_cores);
  for (int s = 0; s < params.batch_size; ++s) {
    splits[s] = count_parts(
        varlen_workload(&params, q, k, k_new, leftpad, s), units_per_part, params.max_splits);
  }
}

// Takes the lengths of q, k, k_new and the left padding.
class CountSplits final : public Operation {
 public:
  CountSplits(mx::Stream stream, const SplitCountParams& params)
      : Operation(stream), params_(params) {}

  const char* name() const override { return "CountSplits"; }

 private:
  Outputs describe_outputs(const Arrays&) const override {
    return {{{params_.batch_size}, mx::int32}};
  }

  void check_replay(const Arrays& inputs) override {
    auto input = inputs.begin();
    for (const LengthSource& source : {params_.q, params_.k, params_.k_new, params_.leftpad}) {
      if ((input++)->shape(0) != params_.batch_size + source.cumulative) {
        Call("prepare_varlen_num_blocks", stream())
            .fail("A shapeless compile cannot change batch_size");
      }
    }
  }

  void evaluate(const Arrays& inputs, Arrays& outputs) override {
    SplitCountParams params = params_;
    auto input = inputs.begin();
    for (LengthSource* source : {&params.q, &params.k, &params.k_new, &params.leftpad}) {
      source->stride = short_stride(*input++, 0);
    }
    mx::array& splits = outputs[0];

    run([&](gpu::Queue& queue) { gpu::count_splits(queue, params, inputs, splits); },
        [&] {
          return std::bind(
              count_on_cpu, params, inputs[0].data<int32_t>(), inputs[1].data<int32_t>(),
              inputs[2].data<int32_t>(), inputs[3].data<int32_t>(), splits.data<int32_t>());
        });
  }

  SplitCountParams params_;
};

mx::array per_sequence(
    const Call& call, const std::string& name, const mx::array& values, int size) {
  const mx::array result =
      call.indices(name.c_str(), values, 1, "[batch_size] or, for offsets, [batch_size + 1]");
  if (result.shape(0) != size) {
    call.fail(
        name, " must have ", size, " entries for this batch_size, but has shape ",
        describe(values.shape()));
  }
  return result;
}

mx::array repeated(const Call& call, int value, int batch_size) {
  return mx::broadcast_to(mx::array(value), {batch_size}, call.stream());
}

mx::array resolve(
    const Call& call,
    const std::string& of,
    const Lengths& lengths,
    int batch_size,
    LengthSource& source) {
  call.expect_at_least(("seqlen_" + of).c_str(), lengths.fixed, 0);
  mx::array result = repeated(call, lengths.fixed, batch_size);
  if (lengths.cumulative) {
    result = per_sequence(call, "cu_seqlens_" + of, *lengths.cumulative, batch_size + 1);
  }
  if (lengths.used) {
    result = per_sequence(call, "seqused_" + of, *lengths.used, batch_size);
  }
  source.cumulative = lengths.cumulative && !lengths.used;
  return result;
}

} // namespace

int core_count(mx::Stream stream) {
  gpu::Launcher* launcher = launcher_for(stream);
  return launcher ? launcher->device_info(stream).cores : cpu::num_threads();
}

mx::array prepare_varlen_num_blocks(
    const Call& call, int batch_size, const SplitCountOptions& options) {
  call.expect_at_least("batch_size", batch_size, 0);
  call.expect_at_least("num_heads", options.num_heads, 1);
  call.expect_at_least("num_kv_heads", options.num_kv_heads, 1);
  call.expect_at_least("block_m", options.block_m, 1);
  call.expect_at_least("block_n", options.block_n, 1);
  call.expect_at_least("max_splits", options.max_splits, 1);
  call.expect_at_least("num_cores", options.num_cores.value_or(1), 1);
  if (options.num_heads % options.num_kv_heads != 0) {
    call.fail(
        "num_heads must be a multiple of num_kv_heads, but they are ", options.num_heads, " and ",
        options.num_kv_heads);
  }

  SplitCountParams params{
      .batch_size = batch_size,
      .group = options.pack_gqa ? options.num_heads / options.num_kv_heads : 1,
      .heads = options.pack_gqa ? options.num_kv_heads : options.num_heads,
      .block_m = options.block_m,
      .block_n = options.block_n,
      .max_splits = options.max_splits,
      .num_cores = options.num_cores ? *options.num_cores : core_count(call.stream())};
  const Arrays inputs = {
      resolve(call, "q", options.q, batch_size, params.q),
      resolve(call, "k", options.k, batch_size, params.k),
      resolve(call, "k_new", options.k_new, batch_size, params.k_new),
      options.leftpad_k ? per_sequence(call, "leftpad_k", *options.leftpad_k, batch_size)
                        : repeated(call, 0, batch_size)};
  return Operation::apply(std::make_shared<CountSplits>(call.stream(), params), inputs)[0];
}

} // namespace mlx_paged
