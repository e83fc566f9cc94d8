// One stage of a recurrent step: each tile of the product goes through the gates as soon as it is made.
#pragma once

#include "product.h"

namespace rnnserve::cpu {
namespace {

// The gates of `panels` vectors of units of one row, from vector `first`.
template <class Gates, class Options>
RNNSERVE_INLINE void apply_gates(const StageCall& call, const Options& options, int row, int first, int panels,
                                 const float* sums) {
  const float* projected = call.projected[row] + first * Gates::gates * kLanes;
  const float* const hidden = call.hidden[row];
  float* const memory = call.memory[row];
  float* const target = call.target[row];
  float* const echo = call.echo.data ? call.echo[row] : target;
  Unit<Vector> unit;
  unit.elapsed = Vector(call.elapsed ? call.elapsed[row] : 1.0f);
  for (int at = first * kLanes; at < (first + panels) * kLanes; at += kLanes) {
    RNNSERVE_UNROLL for (int gate = 0; gate < Gates::gates; ++gate, projected += kLanes, sums += kLanes) {
      unit.x[gate] = load(projected);
      unit.u[gate] = load(sums);
    }
    if constexpr (Gates::reads_hidden) unit.hidden = load(hidden + at);
    if constexpr (Gates::reads_memory) unit.memory = load(memory + at);
    RNNSERVE_UNROLL for (int k = 0; k < 3; ++k) {
      unit.constants[k] = k < Gates::constant_count(options) ? load(call.constants[k] + at) : Vector(0.0f);
    }
    const Vector result = Gates::step(unit, options);
    if constexpr (Gates::writes_memory) store(memory + at, unit.memory);
    store(target + at, result);
    store(echo + at, result);
  }
}

template <StageKind Kind, class Options>
void run_stage(const StageCall& call, const Options options) {
  using Gates = Cell<Kind>;
  constexpr int block_panels = kBlockVectors / Gates::gates;
  const int blocks = block_count(call.weight), panels = (call.units + kLanes - 1) / kLanes;
  alignas(64) float tile[kTileRows * kBlockVectors * kLanes];
  const Rows sums{tile, kBlockVectors * kLanes};
  for (int index = 0; index < blocks; ++index) {
    const int block = call.backwards ? blocks - 1 - index : index, first = block * block_panels;
    for (int row = 0, tile_rows; row < call.rows; row += tile_rows) {
      tile_rows = next_tile_rows(call.rows - row);
      multiply_block(call.weight, block, call.sources, row, tile_rows, sums);
      for (int r = 0; r < tile_rows; ++r) {
        apply_gates<Gates>(call, options, row + r, first, smaller(block_panels, panels - first), sums[r]);
      }
    }
  }
}

template <StageKind Kind>
void run_stage_with_options(const StageCall& call) {
  call.options ? run_stage<Kind>(call, *call.options) : run_stage<Kind>(call, Standard{});
}

void stage(const StageCall& call) {
  switch (call.kind) {
    case StageKind::dense: return run_stage_with_options<StageKind::dense>(call);
    case StageKind::gru: return run_stage_with_options<StageKind::gru>(call);
    case StageKind::gru_gates: return run_stage_with_options<StageKind::gru_gates>(call);
    case StageKind::gru_candidate: return run_stage_with_options<StageKind::gru_candidate>(call);
    case StageKind::lstm: return run_stage_with_options<StageKind::lstm>(call);
    case StageKind::cfc_default: return run_stage<StageKind::cfc_default>(call, Standard{});
    case StageKind::cfc_no_gate: return run_stage<StageKind::cfc_no_gate>(call, Standard{});
    case StageKind::cfc_pure: return run_stage<StageKind::cfc_pure>(call, Standard{});
  }
}

}  // namespace
}  // namespace rnnserve::cpu
