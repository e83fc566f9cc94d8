#include "scan.h"

namespace rnnserve::cpu {
namespace {

// Inputs are projected for several steps at once: enough rows to fill tiles, few enough to stay in cache.
constexpr size_t kProjectedFloats = 16384, kMinProjectedRows = 48;
constexpr size_t kMinBandedFloats = 24'000;  // less than this stays largely in L1
constexpr int kLeastBands = 8;               // where there are that many blocks

// The vectors of each live sequence. The hidden state alternates between two buffers, by the parity of the step.
class Spaces {
 public:
  Spaces(const Scan& scan, const Axis& axis, Workspace& work) : scan_(scan), axis_(axis), work_(work) {
    const size_t count = axis.alive(0);
    const size_t sizes[kSpaces] = {scan.hidden_size, scan.hidden_size, scan.cell_size, scan.scratch_size, scan.cell_size * scan.skips};
    size_t total = 0;
    for (const size_t size : sizes) total += row_stride(size);
    float* next = work.states.reserve(count * total);
    for (int space = 0; space < kSpaces; next += count * row_stride(sizes[space++])) {
      rows_[space] = {next, row_stride(sizes[space])};
    }
    for (size_t index = 0; index < count; ++index) {
      const float* const state = work.state(index);
      std::copy_n(state + scan.hidden_at, scan.hidden_size, rows_[0][index]);
      // Going backwards, a sequence may start at either parity.
      if (scan.reverse) std::copy_n(state + scan.hidden_at, scan.hidden_size, rows_[1][index]);
      std::copy_n(state + scan.cell_at, scan.cell_size, rows_[kCell][index]);
      if (scan.skips) std::copy_n(state + scan.cell_at, scan.cell_size, rows_[kSavedCell][index]);
      std::fill_n(rows_[kScratch][index], scan.scratch_size, 0.0f);
    }
  }

  Rows at(Slot slot, int step) const {
    const Rows& rows = rows_[slot.space <= kNext ? slot.space ^ (step & 1) : slot.space];
    return {rows.data + slot.offset, rows.stride};
  }

  Operands sources(const Stage& stage, int step) const {
    const auto& [first, second] = stage.sources;
    return {{at(first, step), at(second, step)}, {first.size, second.size}};
  }

  // Takes back the step just run for the rows that skip it.
  void undo_skipped(int step, Rows elapsed, Rows out) const {
    const Slot output = scan_.stages.back().target;
    for (int index = 0; index < axis_.alive(step); ++index) {
      const bool skipped = *elapsed[index] < 0;
      std::copy_n(rows_[skipped ? kSavedCell : kCell][index], scan_.cell_size, rows_[skipped ? kCell : kSavedCell][index]);
      if (!skipped) continue;
      std::copy_n(at({kPrevious, 0, 0}, step)[index], scan_.hidden_size, at({kNext, 0, 0}, step)[index]);
      std::copy_n(at(output, step)[index], output.size, out[index]);
    }
  }

  void save() const {
    for (int index = 0; index < axis_.alive(0); ++index) {
      const int last = scan_.reverse ? 0 : int(axis_.spans[index].end - axis_.spans[index].first) - 1;
      std::copy_n(at({kNext, 0, 0}, last)[index], scan_.hidden_size, work_.state(index) + scan_.hidden_at);
      std::copy_n(rows_[kCell][index], scan_.cell_size, work_.state(index) + scan_.cell_at);
    }
  }

 private:
  const Scan& scan_;
  const Axis& axis_;
  const Workspace& work_;
  Rows rows_[kSpaces];
};

// What does not change from step to step, given the step's parity.
StageCall prepare_call(const Stage& stage, const Spaces& spaces, int parity) {
  StageCall call{};
  call.kind = stage.kind;
  call.options = stage.options ? &*stage.options : nullptr;
  call.weight = stage.weight.packed();
  call.units = stage.target.size;
  call.sources = spaces.sources(stage, parity);
  call.hidden = spaces.at(stage.hidden, parity);
  call.memory = spaces.at(stage.memory, parity);
  call.target = spaces.at(stage.target, parity);
  call.next_source = call.target.data;
  call.constants = stage.constants->rows();
  call.backwards = parity;  // weights too large for a cache then start with the part that is still in it
  return call;
}

// Gives `call` its sources in fixed point. Returns whether the first row has the scale that looking ahead guesses.
bool quantize_sources(StageCall& call, const Stage& stage, const Spaces& spaces, int step, const Workspace& work) {
  const Rows pairs = work.quantize(call.weight, spaces.sources(stage, step), call.rows, stage.prefers_scale_of_one());
  call.sources.rows[0] = pairs, call.next_source = pairs[call.rows];
  return pairs[0][call.weight.depth] == 1;
}

// A step that looks ahead takes its bands one after another; any other shares out all its strips at once.
void share_stage(const KernelSet& kernels, const StageCall& call, StepThreads& step_threads) {
  const auto run_strips = [&](int first, int end) { kernels.stage(call, first, end); };
  const int strips = call.weight.strips;
  if (!call.carried.data) return step_threads.share(call.weight, 0, strips, call.rows, call.backwards, run_strips);
  for (int turn = 0, last = (strips - 1) / call.band; turn <= last; ++turn) {
    const int first = (call.backwards ? last - turn : turn) * call.band;
    step_threads.share(call.weight, first, std::min(first + call.band, strips), 1, call.backwards, run_strips);
  }
}

}  // namespace

// Bands need a cell whose one product reads just the previous step's hidden state.
int Scan::choose_band() const {
  const Packed& weight = stages[0].weight.packed();
  const bool fits = stages.size() == 1 && stages[0].sources[0].space == kPrevious && !skips;
  if (!fits || weight.strips <= kBlockStrips || weight.strips * weight.strip_stride < kMinBandedFloats) return 0;
  return kBlockStrips * std::max(1, weight.strips / kBlockStrips / kLeastBands);
}

void Scan::run(Workspace& work) const {
  const Axis& axis = work.axes[source.axis];
  const Rows in = work[source], out{work[target].data + target_column, work[target].stride}, times = work[elapsed];
  const Spaces spaces(*this, axis, work);
  work.calls.clear();
  for (const int parity : {0, 1}) {
    for (const Stage& stage : stages) work.calls.push_back(prepare_call(stage, spaces, parity));
  }
  size_t projected_width = 0;
  for (const Stage& stage : stages) projected_width += stage.input_weight.width();
  const int max_rows = int(std::max(kMinProjectedRows, kProjectedFloats / projected_width));

  // Threads look ahead only if one band keeps all of them busy.
  const bool may_look_ahead =
      band && axis.steps() > 1 && work.step_threads->size() <= std::max<size_t>(1, StepThreads::members_for(stages[0].weight.packed(), band, 1));
  bool looks_ahead = false;

  for (int done = 0, count; done < axis.steps(); done += count) {
    const auto step_at = [&](int turn) { return reverse ? axis.steps() - 1 - done - turn : done + turn; };
    int rows = 0;
    for (count = 0; done + count < axis.steps() && rows < max_rows; ++count) rows += axis.alive(step_at(count));
    const int first_row = axis.starts[std::min(step_at(0), step_at(count - 1))];

    const Rows projected = work.projected.rows(rows, projected_width);
    Rows columns = projected;
    for (const Stage& stage : stages) {
      work.multiply(*kernels, stage.input_weight, {in[first_row], in.stride}, rows, columns);
      columns.data += stage.input_weight.width();
    }

    for (int turn = 0; turn < count; ++turn) {
      if (work.abandoned()) return;
      const int step = step_at(turn), row = axis.starts[step];
      float* sums = projected[row - first_row];
      for (size_t index = 0; index < stages.size(); ++index) {
        StageCall& call = work.calls[(step & 1) * stages.size() + index];
        const size_t width = stages[index].input_weight.width();
        call.rows = axis.alive(step);
        call.projected = width ? Rows{sums, projected.stride} : Rows{zeros.data(), 0};
        call.elapsed = {times[row], times.stride};
        if (index + 1 == stages.size()) call.second_target = {out[row], out.stride};
        call.band = band, call.look_ahead_valid = looks_ahead;
        const bool has_usual_scale = !call.weight.fixed_point || quantize_sources(call, stages[index], spaces, step, work);
        looks_ahead = may_look_ahead && call.rows == 1 && has_usual_scale;
        call.carried = looks_ahead ? work.carried.rows(4, stages[0].weight.width()) : Rows{};
        share_stage(*kernels, call, *work.step_threads);
        sums += width;
      }
      if (skips) spaces.undo_skipped(step, {times[row], times.stride}, {out[row], out.stride});
    }
  }
  spaces.save();
}

}  // namespace rnnserve::cpu
