// One pass of a cell: the stages of compiler/stages.py, run over a chunk.
#pragma once

#include <array>
#include <optional>

#include "workspace.h"

namespace rnnserve::cpu {

enum Space { kPrevious, kNext, kCell, kScratch, kSavedCell, kSpaces };

struct Slot {
  int space, offset, size;
};

struct Stage {
  StageKind kind;
  std::optional<Custom> options;
  PackedMatrix input_weight, weight;  // the first is empty if the stage does not read the input
  std::array<Slot, 2> sources;
  Slot target, hidden, memory;  // unused slots are zeros
  std::shared_ptr<const Table> constants;  // an LTC's unfolds share theirs

  // In fixed point. The usual cells keep their state within 1, and a scale that is known beforehand lets them look ahead.
  bool prefers_scale_of_one() const { return !options; }
};

struct Scan : Operation {
  const KernelSet* kernels;
  std::vector<Stage> stages;  // the last one's target is the output
  bool reverse, skips;
  size_t hidden_size, cell_size, scratch_size;
  size_t hidden_at, cell_at;  // in a sequence's state
  int target_column;
  BufferRef elapsed;
  Buffer zeros;  // stands for the input's sums, in a stage that has none
  int band;      // as in StageCall

  int choose_band() const;
  void run(Workspace& work) const override;
};

}  // namespace rnnserve::cpu
