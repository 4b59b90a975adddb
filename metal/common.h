// What every kernel needs. The source is Metal 3.1, and so C++14.

#pragma once

#include <metal_simdgroup>
#include <metal_simdgroup_matrix>
#include <metal_stdlib>

using namespace metal;

#define STATIC_CONST static constant constexpr const

// Arrays stay in registers only if every index is a constant.
#ifndef UNROLL
#define UNROLL _Pragma("clang loop unroll(full)")
#define NO_UNROLL _Pragma("clang loop unroll(disable)")
#endif

#ifndef instantiate_kernel
#define instantiate_kernel(name, function, ...) \
  template [[host_name(name)]] [[kernel]] decltype(function<__VA_ARGS__>) function<__VA_ARGS__>;
#endif

// The built-in type that moves `BYTES` bytes in one access.
template <int BYTES>
struct Bits;
template <>
struct Bits<1> {
  typedef uchar type;
};
template <>
struct Bits<2> {
  typedef ushort type;
};
template <>
struct Bits<4> {
  typedef uint type;
};
template <>
struct Bits<8> {
  typedef uint2 type;
};
template <>
struct Bits<16> {
  typedef uint4 type;
};

// An element of a cache, which starts at `byte` of the word that it was loaded in.
struct Element {
  uint word;
  int byte;
  int nibble; // 1 for four bits that are their byte's upper half
};

METAL_FUNC uint bits_of(Element element, uint mask) {
  return (element.word >> (8 * element.byte)) & mask;
}
