// One stage of a recurrent step: each tile of the product goes through the gates as soon as it is made.
#pragma once

#include "bands.h"
#include "bundle.h"

namespace rnnserve::cpu {
namespace {

// The gates of vectors `first` to `end` of the units of a tile's rows, N vectors at a time.
template <class Gates, int N, class Options>
RNNSERVE_INLINE void apply_gates(const StageCall& call, const Options& options, int row, int tile_rows, int first, int end, Rows sums) {
  constexpr int panel_floats = Gates::gates * kLanes;
  const Rows projected = call.projected, hidden = call.hidden, memory = call.memory, target = call.target;
  const Rows second_target = call.second_target.data ? call.second_target : target;
  for (; first + N <= end; first += N, sums.data += N * panel_floats) {
    const int at = first * kLanes;
    Unit<Bundle<N>> unit;
    RNNSERVE_UNROLL for (int k = 0; k < 3; ++k) {
      unit.constants[k] = k < Gates::constant_count(options) ? load_bundle<N>(call.constants[k] + at, kLanes) : Bundle<N>(0.0f);
    }
    for (int r = row; r < row + tile_rows; ++r) {
      RNNSERVE_UNROLL for (int gate = 0; gate < Gates::gates; ++gate) {
        unit.x[gate] = load_bundle<N>(projected[r] + first * panel_floats + gate * kLanes, panel_floats);
        unit.u[gate] = load_bundle<N>(sums[r - row] + gate * kLanes, panel_floats);
      }
      unit.elapsed = Bundle<N>(call.elapsed.data ? *call.elapsed[r] : 1.0f);
      if constexpr (Gates::reads_hidden) unit.hidden = load_bundle<N>(hidden[r] + at, kLanes);
      if constexpr (Gates::reads_memory) unit.memory = load_bundle<N>(memory[r] + at, kLanes);
      const Bundle<N> result = Gates::step(unit, options);
      if constexpr (Gates::writes_memory) store(memory[r] + at, unit.memory);
      store(target[r] + at, result);
      store(second_target[r] + at, result);
    }
  }
  if constexpr (N > 1) apply_gates<Gates, N - 1>(call, options, row, tile_rows, first, end, sums);
}

template <StageKind Kind, class Options>
void run_stage(const StageCall& call, const Options options, int first_strip, int end_strip) {
  using Gates = Cell<Kind>;
  constexpr bool rare = sizeof(Options) > sizeof(Standard) && Gates::gates > 1;  // not worth the code
  const int panels = (call.units + kLanes - 1) / kLanes;
  alignas(64) float tile[kTileRows * kBlockVectors * kLanes];
  // Pieces end at multiples of `span`, so none crosses a band.
  int span = kBlockStrips;
  if (call.rows == 1 && !call.band) span *= kTileRows;  // one row leaves room for more gates at a time
  if (call.carried.data) span = call.band;
  const int first_piece = first_strip / span, last_piece = (end_strip - 1) / span;
  for (int turn = 0; turn <= last_piece - first_piece; ++turn) {
    const int edge = (call.backwards ? last_piece - turn : first_piece + turn) * span;
    const int strip = edge < first_strip ? first_strip : edge, strips = smaller(edge + span, end_strip) - strip;
    const int first = strip * kStripVectors / Gates::gates, end = smaller(panels, (strip + strips) * kStripVectors / Gates::gates);
    const Terms terms = plain_terms(call, strip, Gates::gates);
    for (int row = 0, tile_rows; row < call.rows; row += tile_rows) {
      tile_rows = next_tile(call.rows - row, kTileRows);
      Rows sums{tile, kBlockVectors * kLanes};
      if (call.carried.data) {
        sums = multiply_and_look_ahead(call, strip, strips, Gates::gates);
      } else if (call.rows == 1) {
        multiply_row(call.weight, strip, strips, terms, tile, call.backwards);
      } else {
        multiply_rows(tile_rows, call.weight, strip, strips, terms, row, sums);
      }
      apply_gates<Gates, rare ? 1 : 4>(call, options, row, tile_rows, first, end, sums);
    }
    if (const FixedPointKernels* fixed = call.weight.fixed_point; fixed && call.carried.data) {
      fixed->round_values(call.target.data + first * kLanes, (end - first) * kLanes, call.weight.top, call.next_source, first * kLanes);
    }
  }
}

template <StageKind Kind>
void run_synapses(const StageCall& call) {
  using Gates = Cell<Kind>;
  for (int at = 0; at < call.units; at += kLanes) {
    const auto constant = [&](int k) { return load(call.constants[k] + at); };
    for (int r = 0; r < call.rows; ++r) {
      const Vector zero(0.0f);
      Unit<Vector> unit{{zero}, {zero, zero}, zero, zero, {constant(0), constant(1), constant(2)}, zero};
      unit.elapsed = Vector(call.elapsed.data ? *call.elapsed[r] : 1.0f);
      if constexpr (Gates::reads_hidden) {
        unit.x[0] = load(call.sources.rows[1][r] + at);
        unit.hidden = load(call.hidden[r] + at);
        unit.memory = load(call.memory[r] + at);
      }
      Gates::add_synapses(unit, call.sources.sizes[0], constant, [&](int i) { return Vector(call.sources.rows[0][r][i]); });
      const Vector result = Gates::step(unit, Standard{});
      if constexpr (Gates::writes_memory) store(call.memory[r] + at, unit.memory);
      store(call.target[r] + at, result);
      if (call.second_target.data) store(call.second_target[r] + at, result);
    }
  }
}

template <StageKind Kind>
void run_stage_with_options(const StageCall& call, int first, int end) {
  call.options ? run_stage<Kind>(call, *call.options, first, end) : run_stage<Kind>(call, Standard{}, first, end);
}

// An LTC's stages have no weight, and so no strips.
void stage(const StageCall& call, int first, int end) {
  switch (call.kind) {
    case StageKind::dense: return run_stage_with_options<StageKind::dense>(call, first, end);
    case StageKind::gru: return run_stage_with_options<StageKind::gru>(call, first, end);
    case StageKind::gru_gates: return run_stage_with_options<StageKind::gru_gates>(call, first, end);
    case StageKind::gru_candidate: return run_stage_with_options<StageKind::gru_candidate>(call, first, end);
    case StageKind::lstm: return run_stage_with_options<StageKind::lstm>(call, first, end);
    case StageKind::cfc_default: return run_stage_with_options<StageKind::cfc_default>(call, first, end);
    case StageKind::cfc_no_gate: return run_stage_with_options<StageKind::cfc_no_gate>(call, first, end);
    case StageKind::cfc_pure: return run_stage<StageKind::cfc_pure>(call, Standard{}, first, end);
    case StageKind::ltc_sensory: return run_synapses<StageKind::ltc_sensory>(call);
    case StageKind::ltc: return run_synapses<StageKind::ltc>(call);
  }
}

}  // namespace
}  // namespace rnnserve::cpu
