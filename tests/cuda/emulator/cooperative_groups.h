#pragma once

namespace cooperative_groups {

struct grid_group {
  void sync(int line = __builtin_LINE()) const { emulator::wait(emulator::Wait::grid, line); }
};

inline grid_group this_grid() { return {}; }

}  // namespace cooperative_groups
