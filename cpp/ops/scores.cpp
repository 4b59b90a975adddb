#include "ops/scores.h"

#include "mlx/ops.h"
#include "ops/attention_inputs.h"

namespace mlx_paged {
namespace {

void check_lse(const Call& call, const mx::array& lse, const mx::array& q) {
  call.expect_rank("lse", lse, 2, "[T, H]");
  call.expect_float32("lse", lse);
  call.expect_agreement(lse.shape(0) == q.shape(0), "number of queries", "lse", lse, "q", q);
  call.expect_agreement(lse.shape(1) == q.shape(1), "number of heads", "lse", lse, "q", q);
}

// Takes attention's inputs, then lse, and then any earlier piece's masses.
class PagedAttentionScores final : public Operation {
 public:
  PagedAttentionScores(mx::Stream stream, const AttentionSettings& settings)
      : Operation(stream), settings_(settings) {}

  const char* name() const override { return "PagedAttentionScores"; }

  // For a call whose lengths were made from these shapes.
  void require_shapes(const Batch& batch) {
    required_shapes_ = {batch.q.shape(), batch.k_cache.shape()};
  }

 private:
  const mx::array& lse_among(const Arrays& inputs) const {
    return inputs.end()[settings_.piece.index > 0 ? -2 : -1];
  }

  Outputs describe_outputs(const Arrays& inputs) const override {
    const AttentionArrays in = settings_.unpack(inputs);
    const int blocks = in.block_tables ? in.block_tables->shape(1) : 1;
    const int keys = blocks * cache_shape(in.k_cache).block_size;
    Outputs outputs = {{{in.context_lens.shape(0), in.q.shape(1), keys}, mx::float32}};
    settings_.continue_results(inputs, outputs);
    settings_.return_caches(inputs, outputs);
    return outputs;
  }

  void check_replay(const Arrays& inputs) override {
    if (required_shapes_ && *required_shapes_ != std::pair(inputs[0].shape(), inputs[1].shape())) {
      Call("calc_reduced_attn_scores", stream())
          .fail("q and k must keep their shapes under mx.compile(shapeless=True)");
    }
    const Call call("paged_attention_scores", stream());
    check_replayed_attention(call, settings_.unpack(inputs), /*has_values=*/false);
    check_lse(call, lse_among(inputs), inputs[0]);
  }

  void evaluate(const Arrays& inputs, Arrays& outputs) override {
    mx::array& masses = outputs[0];
    if (masses.size() == 0) {
      return;
    }
    const AttentionArrays in = settings_.unpack(inputs);
    const mx::array& lse = lse_among(inputs);
    const ScoreParams params{
        .attention = attention_params(in, settings_),
        .lse_token_stride = stride(lse, 0),
        .lse_head_stride = stride(lse, 1),
        .width = masses.shape(2)};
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

  AttentionSettings settings_;
  std::optional<std::pair<mx::Shape, mx::Shape>> required_shapes_;
};

Arrays sum_masses(
    const Call& call, Attention& attention, const mx::array& lse, bool has_fixed_shapes) {
  auto& [caches, batch, options] = attention;
  check_attention_shapes(call, batch, nullptr, options);
  check_lse(call, lse, batch.q);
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
  inputs.push_back(lse);
  const BatchParams sizes = batch_params(batch, options.scalars.causal, options.scalars.window);
  const gpu::CallSize size{sizes, batch.q.shape(2), sizes.capacity};
  return apply_in_pieces(settings, std::move(inputs), size, [&](const AttentionSettings& piece) {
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
  Attention attention{{cache, cache}, batch, std::move(options)};
  return mx::expand_dims(sum_masses(call, attention, lse, true)[0], 2, stream);
}

} // namespace mlx_paged
