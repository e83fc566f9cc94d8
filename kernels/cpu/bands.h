// Two steps of one sequence for one reading of the recurrent weights, whose speed from the cache is what limits it.
//
// The units are cut into bands. A band's weights have three runs of columns: `lower` reads the state of the bands before
// it, `own` its own, and `upper` those after. An even step takes the bands first to last, so when it comes to one, the
// new state of those before is known: `lower` multiplies the old state and the new at once, and the second sum is carried
// to the next step. That step goes last to first and does the same with `upper`. With n bands, a step reads
// (n + 1) / 2n of the weights.
//
// A banded sum is (bias + lower + own) + upper, also in a step that does not look ahead, so that both round alike.
//
// In fixed point, the new state is rounded before its largest value is known, on the guess that this is at most 1. If
// the guess was wrong, the next step does not use what was carried.
#pragma once

#include "product.h"

namespace rnnserve::cpu {
namespace {

struct Columns {
  int first, end;
};

// Of the band that holds `strip`.
RNNSERVE_INLINE Columns own_columns(const StageCall& call, int strip, int gates) {
  const int columns = call.band * kStripFloats / gates / (call.weight.fixed_point ? 2 : 1), first = strip / call.band * columns;
  return {first, smaller(first + columns, call.weight.depth)};
}

RNNSERVE_INLINE Term term_of(Rows state, Columns columns, const float* start, bool adds, bool is_partial = false) {
  return {{state.data + columns.first, state.stride}, columns.first, columns.end - columns.first, start, adds, is_partial};
}

// For a step that does not look ahead. Without bands, each source is a term.
RNNSERVE_INLINE Terms plain_terms(const StageCall& call, int strip, int gates) {
  const Operands& in = call.sources;
  if (call.weight.fixed_point) return {{term_of(in.rows[0], {0, call.weight.depth}, nullptr, false)}, 1};
  const int depth = call.weight.depth, split = call.band ? own_columns(call, strip, gates).end : in.sizes[0];
  const Term rest = call.band ? term_of(in.rows[0], {split, depth}, nullptr, true) : Term{in.rows[1], split, depth - split, nullptr, true};
  return {{term_of(in.rows[0], {0, split}, call.weight.start(), false), rest}, split < depth ? 2 : 1};
}

// Returns this step's sums for `strips`, which are all in one band.
RNNSERVE_INLINE Rows multiply_and_look_ahead(const StageCall& call, int strip, int strips, int gates) {
  const Packed& weight = call.weight;
  const Columns own = own_columns(call, strip, gates);
  const bool odd = call.backwards;
  float* const source = call.sources.rows[0].data;
  float *const even_state = odd ? call.next_source : source, *const odd_state = odd ? source : call.next_source;
  const Rows states{even_state, size_t(odd_state - even_state)};  // [even, odd step]
  const Rows lower = call.carried, upper{call.carried[2], lower.stride};  // likewise
  const auto from_strip = [&](Rows rows) { return Rows{rows.data + strip * kStripFloats, rows.stride}; };
  const auto for_both_steps = [&](Columns columns, const float* start, Rows out) {
    multiply_rows(2, weight, strip, strips, {{term_of(states, columns, start, false, true)}, 1}, 0, from_strip(out));
  };
  // A first step has nothing carried, so it reads both runs, and the next overwrites the sum that could not yet be right.
  if (!odd || !call.look_ahead_valid) for_both_steps({0, own.first}, weight.start(), lower);
  if (odd || !call.look_ahead_valid) for_both_steps({own.end, weight.depth}, nullptr, upper);
  const int now = odd;  // this step's row
  const Rows sums = from_strip({upper[now], 0});
  multiply_rows(1, weight, strip, strips, {{term_of(states, own, lower[now], own.end < weight.depth)}, 1}, now, sums);
  return sums;
}

}  // namespace
}  // namespace rnnserve::cpu
