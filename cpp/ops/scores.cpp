#include "ops/scores.h"

#include "mlx/ops.h"
#include "ops/attention_inputs.h"

namespace mlx_paged {
namespace {

void check_per_row(
    const Call& call, const char* name, const mx::array& values, const mx::array& q) {
  call.expect_rank(name, values, 2, "[T, H]");
  call.expect_agreement(values.shape(0) == q.shape(0), "number of queries", name, values, "q", q);
  call.expect_agreement(values.shape(1) == q.shape(1), "number of heads", name, values, "q", q);
}

void check_lse(const Call& call, const mx::array& lse, const mx::array& q) {
  check_per_row(call, "lse", lse, q);
  call.expect_float32("lse", lse);
}

void check_indexer(
    const Call& call, const mx::array& q, const mx::array& weights, const mx::array& k_cache) {
  check_per_row(call, "weights", weights, q);
  call.expect_float("weights", weights);
  if (k_cache.shape(1) != 1) {
    call.fail("k_cache must have one head, but has shape ", describe(k_cache.shape()));
  }
}

// Gives a float32 for each position that the block table can address. It takes attention's inputs,
// then a float32 for each query and head, and then any earlier piece's result.
class KeyOperation : public Operation {
 public:
  KeyOperation(mx::Stream stream, const AttentionSettings& settings)
      : Operation(stream), settings_(settings) {}

 protected:
  // Without its last axis.
  virtual mx::Shape result_rows(const AttentionArrays& in) const = 0;

  const mx::array& per_row(const Arrays& inputs) const {
    return inputs.end()[settings_.piece.index > 0 ? -2 : -1];
  }

  ScoreParams score_params(
      const AttentionArrays& in, const mx::array& per_row, const mx::array& result) const {
    return {
        .attention = attention_params(in, settings_),
        .per_row_token_stride = stride(per_row, 0),
        .per_row_head_stride = stride(per_row, 1),
        .width = result.shape(-1)};
  }

  AttentionSettings settings_;

 private:
  Outputs describe_outputs(const Arrays& inputs) const final {
    const AttentionArrays in = settings_.unpack(inputs);
    const int blocks = in.block_tables ? in.block_tables->shape(1) : 1;
    mx::Shape shape = result_rows(in);
    shape.push_back(blocks * cache_shape(in.k_cache).block_size);
    Outputs outputs = {{std::move(shape), mx::float32}};
    settings_.continue_results(inputs, outputs);
    settings_.return_caches(inputs, outputs);
    return outputs;
  }
};

class PagedIndexScores final : public KeyOperation {
 public:
  using KeyOperation::KeyOperation;

  const char* name() const override { return "PagedIndexScores"; }

 private:
  mx::Shape result_rows(const AttentionArrays& in) const override { return {in.q.shape(0)}; }

  void check_replay(const Arrays& inputs) override {
    const Call call("paged_index_scores", stream());
    check_replayed_attention(call, settings_.unpack(inputs), settings_, /*has_values=*/false);
    check_indexer(call, inputs[0], per_row(inputs), inputs[1]);
  }

  void evaluate(const Arrays& inputs, Arrays& outputs) override {
    mx::array& scores = outputs[0];
    if (scores.size() == 0) {
      return;
    }
    const AttentionArrays in = settings_.unpack(inputs);
    const mx::array& weights = per_row(inputs);
    const ScoreParams params = score_params(in, weights, scores);
    run(
        [&](gpu::Queue& queue) {
          gpu::score_index(
              queue, params, in, weights, settings_.cache_access(), settings_.piece, scores);
        },
        [&] {
          const cpu::IndexArrays arrays{
              cpu_pointers(in), weights.data<float>(), scores.data<float>()};
          return std::bind(cpu::score_index, float_type(in.q), params, arrays);
        });
  }
};

class PagedAttentionScores final : public KeyOperation {
 public:
  using KeyOperation::KeyOperation;

  const char* name() const override { return "PagedAttentionScores"; }

  // For a call whose lengths were made from these shapes.
  void require_shapes(const Batch& batch) {
    required_shapes_ = {batch.q.shape(), batch.k_cache.shape()};
  }

 private:
  mx::Shape result_rows(const AttentionArrays& in) const override {
    return {in.context_lens.shape(0), in.q.shape(1)};
  }

  void check_replay(const Arrays& inputs) override {
    if (required_shapes_ && *required_shapes_ != std::pair(inputs[0].shape(), inputs[1].shape())) {
      Call("calc_reduced_attn_scores", stream())
          .fail("q and k must keep their shapes under mx.compile(shapeless=True)");
    }
    const Call call("paged_attention_scores", stream());
    check_replayed_attention(call, settings_.unpack(inputs), settings_, /*has_values=*/false);
    check_lse(call, per_row(inputs), inputs[0]);
  }

  void evaluate(const Arrays& inputs, Arrays& outputs) override {
    mx::array& masses = outputs[0];
    if (masses.size() == 0) {
      return;
    }
    const AttentionArrays in = settings_.unpack(inputs);
    const mx::array& lse = per_row(inputs);
    const ScoreParams params = score_params(in, lse, masses);
    run(
        [&](gpu::Queue& queue) {
          gpu::sum_masses(
              queue, params, in, lse, settings_.cache_access(), settings_.piece, masses);
        },
        [&] {
          const cpu::ScoreArrays arrays{cpu_pointers(in), lse.data<float>(), masses.data<float>()};
          return std::bind(cpu::sum_masses, float_type(in.q), params, arrays);
        });
  }

  std::optional<std::pair<mx::Shape, mx::Shape>> required_shapes_;
};

Arrays apply_to_keys(
    const Call& call, Attention& attention, const mx::array& per_row, const MakePiece& make) {
  auto& [caches, batch, options] = attention;
  const int64_t blocks = batch.block_tables ? batch.block_tables->shape(1) : 1;
  if (blocks * cache_shape(batch.k_cache).block_size > kLongestContext) {
    call.fail(
        "A sequence must have room for at most ", kLongestContext, " tokens, but has ", blocks,
        " blocks of k_cache, of shape ", describe(batch.k_cache.shape()));
  }
  const Storage storage = caches.pooled ? check_storage(call, caches, "q", batch.q)
                                        : check_key_storage(call, caches, batch.q);
  hadamard_rotate_queries(call, batch, storage);
  Arrays inputs;
  AttentionSettings settings = pack_attention(attention, storage, inputs);
  inputs.push_back(per_row);
  const BatchParams sizes = batch_params(batch, options.scalars.causal, options.scalars.window);
  const gpu::CallSize size{sizes, batch.q.shape(2), sizes.capacity};
  return apply_in_pieces(settings, std::move(inputs), size, make);
}

Arrays sum_masses(
    const Call& call, Attention& attention, const mx::array& lse, bool has_fixed_shapes) {
  check_attention_shapes(call, attention.batch, nullptr, attention.options);
  check_lse(call, lse, attention.batch.q);
  return apply_to_keys(call, attention, lse, [&](const AttentionSettings& piece) {
    const auto operation = std::make_shared<PagedAttentionScores>(call.stream(), piece);
    if (has_fixed_shapes) {
      operation->require_shapes(attention.batch);
    }
    return operation;
  });
}

void check_dense(const Call& call, const mx::array& q, const mx::array& k, const mx::array& lse) {
  call.expect_rank("q", q, 4, "[B, Lq, H, D]");
  call.expect_rank("k", k, 4, "[B, Lk, Hkv, D]");
  call.expect_rank("softmax_lse", lse, 3, "[B, H, >= Lq]");
  call.expect_float("q", q);
  call.expect_same_type("k", k, "q", q);
  call.expect_float32("softmax_lse", lse);
  check_head_size(call, "q", q, q.shape(3));
  call.expect_agreement(k.shape(0) == q.shape(0), "batch size", "k", k, "q", q);
  call.expect_agreement(k.shape(3) == q.shape(3), "head size", "k", k, "q", q);
  call.expect_agreement(lse.shape(0) == q.shape(0), "batch size", "softmax_lse", lse, "q", q);
  call.expect_agreement(lse.shape(1) == q.shape(2), "number of heads", "softmax_lse", lse, "q", q);
  if (q.shape(2) == 0 || k.shape(2) == 0 || q.shape(2) % k.shape(2) != 0) {
    call.fail(
        "The heads of q must be a multiple of those of k, but q has ", q.shape(2), " and k has ",
        k.shape(2));
  }
  if (lse.shape(2) < q.shape(1)) {
    call.fail(
        "softmax_lse must have a column for each of the ", q.shape(1),
        " queries of q, but has shape ", describe(lse.shape()));
  }
}

} // namespace

Arrays paged_attention_scores(const Call& call, Attention& attention, const mx::array& lse) {
  return sum_masses(call, attention, lse, false);
}

Arrays paged_index_scores(const Call& call, Attention& attention, const mx::array& weights) {
  check_attention_shapes(call, attention.batch, nullptr, attention.options);
  check_indexer(call, attention.batch.q, weights, attention.batch.k_cache);
  return apply_to_keys(
      call, attention, mx::astype(weights, mx::float32, call.stream()),
      [&](const AttentionSettings& piece) {
        return std::make_shared<PagedIndexScores>(call.stream(), piece);
      });
}

// The keys are a dense cache, and the batch a ragged one that happens to be even.
mx::array calc_reduced_attn_scores(
    const Call& call,
    const mx::array& q,
    const mx::array& k,
    const mx::array& softmax_lse,
    AttentionOptions options) {
  check_dense(call, q, k, softmax_lse);
  const mx::Stream stream = call.stream();
  const int sequences = q.shape(0);
  const int queries = q.shape(1);
  std::vector<int> offsets(sequences + 1);
  for (int s = 0; s <= sequences; ++s) {
    offsets[s] = int(int64_t(s) * queries);
  }
  const std::vector<int> lengths(sequences, k.shape(1));
  const mx::array cache = mx::swapaxes(k, 1, 2, stream);
  const Batch batch{
      .q = mx::flatten(q, 0, 1, stream),
      .k_cache = cache,
      .context_lens = mx::array(lengths.begin(), {sequences}),
      .cu_seqlens_q = mx::array(offsets.begin(), {sequences + 1})};
  const mx::array by_head =
      mx::slice(softmax_lse, {0, 0, 0}, {sequences, q.shape(2), queries}, stream);
  const mx::array lse = mx::flatten(mx::swapaxes(by_head, 1, 2, stream), 0, 1, stream);
  Attention attention{{cache}, batch, std::move(options)};
  return mx::expand_dims(sum_masses(call, attention, lse, true)[0], 2, stream);
}

} // namespace mlx_paged
