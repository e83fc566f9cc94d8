// A recurrent layer: the stages of backends/stages.py, run over a chunk.
#pragma once

#include <array>
#include <optional>

#include "layer.h"

namespace rnnserve::cpu {

enum Space { kPrevious, kNext, kCell, kScratch, kSpaces };

struct Slot {
  int space, offset, size;
};

struct Stage {
  StageKind kind;
  std::optional<Custom> options;
  PackedMatrix input_weight, weight;  // the first is empty if the stage does not read the input
  std::array<Slot, 2> sources;
  Slot target, hidden, memory;  // unused slots are zeros
  Table constants;
};

struct Direction {
  std::vector<Stage> stages;  // the last one's target starts with the output
  bool reverse, uses_timespans;
  size_t hidden_size, cell_size, scratch_size, output_size;
  size_t hidden_at, cell_at;  // in a sequence's state
};

class Recurrent : public Layer {
 public:
  Recurrent(const KernelSet& kernels, int input_size, std::vector<Direction> directions);
  void run(Workspace& work) const override;

 private:
  void run_direction(const Direction& direction, Workspace& work, Rows in, Rows out) const;

  const KernelSet& kernels_;
  int input_size_;
  std::vector<Direction> directions_;
  size_t written_width_ = 0;
  Buffer zeros_;
};

}  // namespace rnnserve::cpu
