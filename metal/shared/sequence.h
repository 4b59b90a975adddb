// Which keys a sequence's queries see. Plain C++, shared by the GPU and the CPU kernels.

#pragma once

// The half-open range [begin, end), empty unless begin < end.
struct Range {
  int begin;
  int end;
};

inline Range overlap(Range a, Range b) {
  return Range{a.begin > b.begin ? a.begin : b.begin, a.end < b.end ? a.end : b.end};
}

struct Sequence {
  int first_query; // its first row of q
  int num_queries;
  int length; // keys, the queries' own included
};

// For a >= 0 and b > 0; cannot overflow.
inline int ceil_div(int a, int b) {
  return a == 0 ? 0 : (a - 1) / b + 1;
}

// The queries stand last, so a position is negative where they outnumber the keys.
inline int query_position(Sequence sequence, int query) {
  return sequence.length - sequence.num_queries + query;
}

// The keys that at least one of the sequence's `queries` sees, before any tree mask.
inline Range visible_keys(Sequence sequence, Range queries, bool causal, int window) {
  const int first = query_position(sequence, queries.begin);
  const int end = causal ? query_position(sequence, queries.end) : sequence.length;
  return Range{window > 0 && first >= window ? first - window + 1 : 0, end > 0 ? end : 0};
}

// The queries that see at least one of `keys`, which are some of the sequence's.
inline Range queries_that_see(Sequence sequence, Range keys, bool causal, int window) {
  const int first = causal ? keys.begin - query_position(sequence, 0) : 0;
  // Counted back from the last query, since a window may be as large as an int.
  const int too_late = window > 0 ? sequence.length - (keys.end - 1) - window : 0;
  return Range{first > 0 ? first : 0, sequence.num_queries - (too_late > 0 ? too_late : 0)};
}
