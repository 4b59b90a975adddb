// The private module mlx_paged._ext. The public functions, with their docs and types, are Python.
// Each function here first takes the name of the one that the user called, for its errors.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/arguments.h"
#include "bindings/tuning.h"
#include "cpu/kernels.h"
#include "environment.h"
#include "ops/attention.h"
#include "ops/cache.h"
#include "ops/operation.h"
#include "ops/scores.h"
#include "ops/split_counts.h"
#include "ops/step.h"

#ifdef MLX_PAGED_HAS_SIMULATOR
#include "launchers/simulator/bindings.h"
#endif

namespace mlx_paged {
namespace {

using mx::array;

Batch read_batch(Arguments& in, const array& k_cache) {
  return {
      .q = in.required<array>("q"),
      .k_cache = k_cache,
      .block_tables = in.optional<array>("block_tables"),
      .context_lens = in.required<array>("context_lens")};
}

CacheArguments read_keys(Arguments& in, bool pooled) {
  return {
      .k_cache = in.required<array>("k_cache"),
      .kv_cache_dtype = in.optional<std::string_view>("kv_cache_dtype").value_or("auto"),
      .k_scale = in.optional<Scale>("k_scale").value_or(Scale{}),
      .pooled = pooled};
}

// With `may_be_latent`, v_cache may be None even without v_head_dim.
CacheArguments read_caches(Arguments& in, bool pooled, bool may_be_latent = false) {
  CacheArguments caches = read_keys(in, pooled);
  caches.v_head_dim = in.optional<int>("v_head_dim");
  const nb::handle v_cache = in.take("v_cache");
  if (!v_cache.is_none()) {
    caches.v_cache = in.convert<array>("v_cache", v_cache);
  } else if (!may_be_latent && !caches.v_head_dim) {
    in.wrong_type("v_cache", "an mx.array, unless v_head_dim makes the cache latent", v_cache);
  }
  caches.v_scale = in.optional<Scale>("v_scale").value_or(Scale{});
  return caches;
}

// A latent cache takes none.
std::optional<array> read_values(Arguments& in, const CacheArguments& caches) {
  return caches.v_cache ? in.required<array>("v") : in.optional<array>("v");
}

void refuse(
    const Arguments& in, const nb::dict& keywords, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (keywords.contains(name)) {
      in.unknown_option(name);
    }
  }
}

ScoreOptions read_score_options(Arguments& in) {
  ScoreOptions options{};
  for (const ScoreOption& option : kScoreOptions) {
    const std::optional<float> value = in.optional<float>(option.name);
    if (value && !option.is_valid(*value)) {
      in.fail(option.name, " must be ", option.requirement, ", but is ", *value);
    }
    options.*option.member = value.value_or(option.if_absent);
  }
  return options;
}

// What attention, its scores and the decode step all take.
Attention read_attention(Arguments& in, CacheArguments caches) {
  Batch batch = read_batch(in, caches.k_cache);
  Attention attention{std::move(caches), std::move(batch)};
  AttentionOptions& options = attention.options;
  options.scalars = {.score = read_score_options(in), .window = in.optional<int>("window")};
  for_each_array_option(
      [&](const char* name, std::optional<array>& option) { option = in.optional<array>(name); },
      options.arrays);
  return attention;
}

// What a decode step, with one query a sequence, does not take.
void read_query_options(Arguments& in, Attention& attention) {
  attention.batch.cu_seqlens_q = in.optional<array>("cu_seqlens_q");
  attention.options.scalars.causal = in.optional<bool>("causal").value_or(true);
}

NumSplits read_num_splits(Arguments& in) {
  const nb::handle splits = in.take("num_splits");
  if (splits.is_none()) {
    return {};
  }
  if (nb::isinstance<array>(splits)) {
    return nb::cast<array>(splits);
  }
  if (nb::isinstance<nb::list>(splits) || nb::isinstance<nb::tuple>(splits)) {
    std::vector<int> counts;
    for (const nb::handle count : splits) {
      counts.push_back(in.convert<int>("each of num_splits", count));
    }
    return array(counts.begin(), {int(counts.size())}, mx::int32);
  }
  return in.convert<int>("num_splits", splits);
}

void read_split_options(Arguments& in, AttentionOptions& options) {
  options.plan = in.optional<Plan>("plan");
  options.num_splits = read_num_splits(in);
}

// These may come in a tuple. To add them to the dict would cost a tenth of a call's time.
constexpr std::string_view kLeadingArguments[] = {
    "q", "k_cache", "v_cache", "block_tables", "context_lens", "return_lse"};

// Returns out, then lse if return_lse asks for it, then a pool's arrays.
std::vector<array> bind_attention(
    const char* operation, nb::dict keywords, nb::tuple leading, bool pooled, bool in_partitions) {
  Arguments in(operation, Keywords(keywords, kLeadingArguments, leading));
  Attention attention = read_attention(in, read_caches(in, pooled));
  attention.options.scalars.key_span = in.optional<int>("key_span").value_or(1);
  read_split_options(in, attention.options);
  read_query_options(in, attention);
  attention.options.in_partitions = in_partitions;
  const bool returns_lse = in.optional<bool>("return_lse").value_or(false);
  in.finish();
  return paged_attention(in, attention, returns_lse);
}

std::vector<array> bind_scores(const char* operation, nb::dict keywords, bool pooled) {
  Arguments in(operation, keywords);
  refuse(in, keywords, {"mask", "key_indices"});
  Attention attention = read_attention(in, pooled ? read_caches(in, true) : read_keys(in, false));
  const array lse = in.required<array>("lse");
  read_query_options(in, attention);
  in.finish();
  return paged_attention_scores(in, attention, lse);
}

std::vector<array> bind_index_scores(const char* operation, nb::dict keywords, bool pooled) {
  Arguments in(operation, keywords);
  const CacheArguments caches = pooled ? read_caches(in, true) : read_keys(in, false);
  Attention attention{caches, read_batch(in, caches.k_cache)};
  attention.batch.cu_seqlens_q = in.optional<array>("cu_seqlens_q");
  return paged_index_scores(in, attention, in.required<array>("weights"));
}

array bind_dense_scores(const char* operation, nb::dict keywords) {
  Arguments in(operation, keywords);
  const array q = in.required<array>("q");
  const array k = in.required<array>("k");
  const array lse = in.required<array>("softmax_lse");
  const ScalarOptions options{
      .score = read_score_options(in), .causal = in.required<bool>("causal")};
  return calc_reduced_attn_scores(in, q, k, lse, {.scalars = options});
}

std::vector<array> bind_step(
    const char* operation, nb::dict keywords, bool pooled, bool has_token_axis) {
  Arguments in(operation, keywords);
  if (!pooled) {
    refuse(in, keywords, {"v_head_dim"});
    in.convert<array>("v_cache", keywords["v_cache"]);
  }
  refuse(in, keywords, {"tree_mask", "mask", "key_indices"});
  Attention attention = read_attention(in, read_caches(in, pooled));
  const array k = in.required<array>("k");
  const std::optional<array> v = read_values(in, attention.caches);
  const RopeOptions defaults;
  const RopeOptions rope{
      .dims = in.optional<int>("rope_dims").value_or(defaults.dims),
      .base = in.optional<double>("rope_base").value_or(defaults.base),
      .traditional = in.optional<bool>("rope_traditional").value_or(defaults.traditional),
      .scale = in.optional<double>("rope_scale").value_or(defaults.scale),
      .freqs = in.optional<array>("rope_freqs")};
  read_split_options(in, attention.options);
  attention.options.scalars.cyclic_window = in.optional<int>("cyclic_window");
  const auto write_lens = has_token_axis ? in.optional<array>("write_lens") : std::nullopt;
  in.finish();
  return decode_step(in, attention, k, v, rope, has_token_axis, write_lens);
}

nb::tuple bind_plan(const char* operation, nb::dict keywords) {
  Arguments in(operation, keywords);
  Batch batch = read_batch(in, in.required<array>("k_cache"));
  batch.cu_seqlens_q = in.optional<array>("cu_seqlens_q");
  return to_python(plan_attention(
      in, std::move(batch), in.optional<array>("v_cache"), in.optional<int>("v_head_dim"),
      in.optional<int>("window"), in.optional<int>("max_query_len"),
      in.optional<int>("max_context_len")));
}

std::vector<array> bind_merge(const char* operation, nb::dict keywords) {
  Arguments in(operation, keywords);
  const array outs = in.required<array>("outs");
  return merge_attention_states(in, outs, in.required<array>("lses"));
}

array bind_split_counts(const char* operation, nb::dict keywords) {
  Arguments in(operation, keywords);
  const int batch_size = in.required<int>("batch_size");
  const SplitCountOptions options{
      .num_heads = in.required<int>("num_heads"),
      .num_kv_heads = in.required<int>("num_kv_heads"),
      .block_m = in.required<int>("block_m"),
      .block_n = in.required<int>("block_n"),
      .max_splits = in.required<int>("max_splits"),
      .num_cores = in.optional<int>("num_cores"),
      .pack_gqa = in.required<bool>("pack_gqa"),
      .q =
          {in.optional<array>("seqused_q"), in.optional<array>("cu_seqlens_q"),
           in.required<int>("seqlen_q")},
      .k =
          {in.optional<array>("seqused_k"), in.optional<array>("cu_seqlens_k"),
           in.required<int>("seqlen_k")},
      .k_new =
          {std::nullopt, in.optional<array>("cu_seqlens_k_new"), in.required<int>("seqlen_k_new")},
      .leftpad_k = in.optional<array>("leftpad_k")};
  return prepare_varlen_num_blocks(in, batch_size, options);
}

std::vector<array> bind_write(
    const char* operation, nb::dict keywords, bool pooled, bool finds_scales) {
  Arguments in(operation, keywords);
  const array k = in.required<array>("k");
  CacheArguments caches = read_caches(in, pooled, /*may_be_latent=*/keywords["v"].is_none());
  const std::optional<array> v = read_values(in, caches);
  if (finds_scales) {
    caches.k_scale = in.convert<array>("k_scale", keywords["k_scale"]);
  }
  if (finds_scales && v) {
    caches.v_scale = in.convert<array>("v_scale", keywords["v_scale"]);
  }
  return write_tokens(in, k, v, caches, in.required<array>("slot_mapping"), finds_scales);
}

std::vector<array> bind_write_int8(const char* operation, nb::dict keywords) {
  Arguments in(operation, keywords);
  const array k = in.required<array>("k");
  const array v = in.required<array>("v");
  return write_int8_cache_kv(in, k, v, in.required<array>("cache_kv"));
}

std::vector<array> bind_gather(const char* operation, nb::dict keywords, mx::Dtype type) {
  Arguments in(operation, keywords);
  const CacheArguments caches = read_caches(in, /*pooled=*/true);
  return gather(in, caches, in.required<array>("slot_mapping"), type);
}

std::vector<array> bind_copy(const char* operation, nb::dict keywords, bool pooled) {
  Arguments in(operation, keywords);
  const nb::handle list = in.take("caches");
  if (!nb::isinstance<nb::list>(list) && !nb::isinstance<nb::tuple>(list)) {
    in.wrong_type("caches", "a list of mx.array", list);
  }
  std::vector<array> caches;
  for (const nb::handle cache : list) {
    caches.push_back(in.convert<array>("each of caches", cache));
  }
  const array src = in.required<array>("src");
  return copy_blocks(in, caches, src, in.required<array>("dst"), pooled);
}

// MLX does not export this, but a tracer knows it.
bool is_tracing() {
  static const array probe = [] {
    array tracer(mx::Shape{}, mx::bool_, nullptr, {});
    tracer.set_tracer(true);
    return tracer;
  }();
  return probe.is_tracer();
}

} // namespace
} // namespace mlx_paged

NB_MODULE(_ext, m) {
  using namespace mlx_paged;
  using namespace nb::literals;

  nb::module_::import_("mlx.core");
  if (!nb::type<mx::array>().is_valid()) {
    throw nb::import_error(
        "mlx_paged was built with a nanobind that does not match MLX's, and so cannot take its "
        "arrays. Build it again with the versions that its pyproject.toml names.");
  }
  if (const char* error = cpu::environment_error()) {
    throw nb::import_error(error);
  }

  m.def("attention", bind_attention);
  m.def("scores", bind_scores, "operation"_a, "arguments"_a, nb::kw_only(), "pooled"_a);
  m.def("index_scores", bind_index_scores, "operation"_a, "arguments"_a, nb::kw_only(), "pooled"_a);
  m.def("dense_scores", bind_dense_scores);
  m.def("plan", bind_plan);
  m.def("merge", bind_merge);
  m.def(
      "merge_two",
      [](const char* operation, const std::vector<array>& first, const std::vector<array>& second,
         mx::Stream stream) { return merge_two_results(Call(operation, stream), first, second); });
  m.def("split_counts", bind_split_counts);
  m.def(
      "write", bind_write, "operation"_a, "arguments"_a, nb::kw_only(), "pooled"_a = false,
      "finds_scales"_a = false);
  m.def("write_int8", bind_write_int8);
  m.def(
      "step", bind_step, "operation"_a, "arguments"_a, nb::kw_only(), "pooled"_a = false,
      "has_token_axis"_a = false);
  m.def("gather", bind_gather);
  m.def("copy", bind_copy, "operation"_a, "arguments"_a, nb::kw_only(), "pooled"_a = false);
  m.def("stream", [](const char* operation, nb::dict keywords) {
    return Arguments(operation, keywords).stream();
  });
  m.attr("MAX_HEAD_SIZE") = int(kMaxHeadSize);
  m.attr("INT4_DIMS") = int(kInt4Dims);
  m.attr("MAX_CONTEXT_LEN") = kLongestContext;
  bind_tuning(m);
  m.def("is_tracing", is_tracing);
  m.def("validates", [] { return environment::flag("MLX_PAGED_VALIDATE") && !is_tracing(); });
  m.def("core_count", [] { return core_count(mx::to_stream({})); });
  m.def("instruction_set", cpu::instruction_set);
#ifdef MLX_PAGED_HAS_SIMULATOR
  bind_simulator(m);
#endif
}
