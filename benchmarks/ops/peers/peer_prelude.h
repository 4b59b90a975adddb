// What MLX's Metal attention kernels need beyond cpp/launchers/cuda/prelude.h.

typedef unsigned long ulong;
typedef unsigned char uint8_t;

namespace msl {
METAL_FUNC uint simdgroups_per_threadgroup() {
  return blockDim.x / 32;
}
} // namespace msl

namespace metal {

template <typename T, T v>
struct integral_constant {
  static constexpr T value = v;
};
template <bool v>
using bool_constant = integral_constant<bool, v>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <bool, typename T, typename F>
struct conditional {
  using type = F;
};
template <typename T, typename F>
struct conditional<true, T, F> {
  using type = T;
};
template <bool condition, typename T, typename F>
using conditional_t = typename conditional<condition, T, F>::type;

template <bool, typename T = void>
struct enable_if {};
template <typename T>
struct enable_if<true, T> {
  using type = T;
};
template <bool condition, typename T = void>
using enable_if_t = typename enable_if<condition, T>::type;

template <typename A, typename B>
constexpr bool is_same_v = false;
template <typename A>
constexpr bool is_same_v<A, A> = true;

template <typename T>
struct is_integral : bool_constant<is_same_v<T, int> || is_same_v<T, short>> {};
template <typename T>
constexpr bool is_integral_v = is_integral<T>::value;

using ::log;
using ::log2;
using ::max;
using ::min;

namespace fast {
using precise::exp2;

METAL_FUNC float exp(float x) {
  return exp2(x * M_LOG2E_F);
}
} // namespace fast

template <typename T, int ROWS, int COLUMNS>
struct simdgroup_matrix {
  vec<T, 2> elements;
  vec<T, 2>& thread_elements() { return elements; }
};

METAL_FUNC uint to_bfloats(float2 pair) {
  uint bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(pair.y), "f"(pair.x));
  return bits;
}

// The kernel widens its bfloat16 inputs to float. Narrowing them again gives it the same tensor
// cores as ours, though an 8 x 8 product fills only half of an instruction.
template <typename Matrix>
METAL_FUNC void simdgroup_multiply_accumulate(Matrix& d, Matrix& a, Matrix& b, Matrix& c) {
  uint right = to_bfloats(b.elements);
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(right));
  float2 unused;
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %8, %9, %9};"
      : "=f"(d.elements.x), "=f"(d.elements.y), "=f"(unused.x), "=f"(unused.y)
      : "r"(to_bfloats(a.elements)), "r"(0), "r"(right), "f"(c.elements.x), "f"(c.elements.y),
        "f"(0.0f));
}

} // namespace metal

template <typename T>
struct Limits {
  static constexpr float finite_min = -FLT_MAX;
};

// A lane's share of a row in one load. Left to itself, NVRTC loads it number by number.
template <int N>
struct WideLoad {
  struct alignas(N * sizeof(bfloat)) Words {
    uint pairs[N / 2];
  } words;

  WideLoad(const bfloat* numbers) : words(*reinterpret_cast<const Words*>(numbers)) {}
  bfloat operator[](int i) const {
    return as_type<bfloat>(ushort(words.pairs[i / 2] >> i % 2 * 16));
  }
};

#define int2 metal::vec<int, 2>
#define short2 metal::vec<short, 2>

METAL_FUNC short2 operator-(short2 a, short2 b) {
  return short2(a.x - b.x, a.y - b.y);
}
