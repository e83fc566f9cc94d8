#include "engine.h"

#include "threads.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace rnnserve::cpu {
namespace {

constexpr size_t kGroupSequences = 48, kLeaderSequences = 12;
constexpr size_t kWholeGroupSteps = 1 << 14;  // bounds memory when a chunk must hold whole sequences
constexpr size_t kChunkFloats = 1 << 14, kMinChunkRows = 192;
constexpr size_t kWorkPerThread = 4'000'000;  // multiply-adds: a few times the cost of starting a thread

// The chunk is the input's steps from `first` to `end`. Any other timeline is there whole.
void lay_out(Axis& axis, AxisShape shape, const Workspace& work, int64_t first, int64_t end) {
  if (shape.stride != 1 || shape.offset != 0) first = 0, end = INT64_MAX;
  axis.spans.resize(work.count);
  axis.starts.clear();
  axis.rows = 0;
  for (size_t index = 0; index < work.count; ++index) {
    const Sequence& sequence = work.sequences[index];
    const int64_t length = shape.length(sequence.length), keep = sequence.keep;
    const int64_t skipped = shape.kind == RowKind::wanted ? std::max<int64_t>(0, length - keep) : 0;
    const auto within = [&](int64_t step) { return std::clamp(step, skipped, length) - skipped; };
    Span& span = axis.spans[index];
    switch (shape.kind) {
      case RowKind::batch: span = {0, length, length, sequence.first_step}; break;
      case RowKind::states: span = {0, 1, 1, sequence.index}; break;
      case RowKind::outputs: span = {0, keep, keep, sequence.first_output}; break;
      default: span = {within(first), within(end), length - skipped, size_t(axis.rows)};
    }
    axis.rows += shape.kind <= RowKind::wanted ? int(span.end - span.first) : 1;
  }
  if (shape.kind != RowKind::steps) return;
  axis.starts.resize(axis.spans[0].end - first + 1);
  int* start = axis.starts.data();
  for (int alive = int(work.count), row = 0; alive > 0; --alive) {
    for (; first < axis.spans[alive - 1].end; ++first) *++start = row += alive;
  }
}

}  // namespace

std::vector<const KernelSet*> available_kernels() {
  std::vector<const KernelSet*> sets;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) sets.push_back(&avx512_kernels);
  if (avx2) sets.push_back(&avx2_kernels);
#endif
  sets.push_back(&simd128_kernels);
  return sets;
}

const FixedPointKernels* fixed_point_kernels([[maybe_unused]] int lanes) {
#if defined(__x86_64__)
  if (lanes == 16) return __builtin_cpu_supports("avx512vnni") ? &avx512_vnni_kernels : &avx512_int16_kernels;
#ifdef RNNSERVE_HAS_AVX_VNNI
  unsigned features, other;  // not every compiler that has these instructions can ask for them by name
  if (lanes == 8 && __get_cpuid_count(7, 1, &features, &other, &other, &other) && features & 1 << 4) return &avx2_vnni_kernels;
#endif
  if (lanes == 8) return &avx2_int16_kernels;
#endif
  return &simd128_int16_kernels;
}

void Engine::advance(const Arrays& arrays, std::vector<Sequence>& sequences) const {
  std::sort(sequences.begin(), sequences.end(), [](const Sequence& a, const Sequence& b) {
    return a.length != b.length ? a.length > b.length : a.first_step < b.first_step;
  });
  size_t total = 0;
  for (const Sequence& sequence : sequences) total += sequence.length + overhead_steps;
  const size_t count = sequences.size(), most_members = members > 1 && StepThreads::has_cores() ? std::min(members, whole_cores) : 1;
  const size_t row_threads = std::max<size_t>(1, count / kLeaderSequences);
  // With no second whole core, now or by quota, a wide layer's few rows stay together: each part would read all the weights.
  const size_t most_threads = members > 1 && most_members == 1 ? row_threads : count * most_members;
  const ThreadGroup workers(std::min(most_threads, total * work_per_step / kWorkPerThread), threads);

  // Threads take rows of their own where there are plenty, since they then never wait for one another.
  const size_t step_thread_count = std::clamp<size_t>(workers.size() / row_threads, 1, most_members);
  const size_t leaders = std::min(count, workers.size() / step_thread_count);

  // Groups of about equal work, the same number for each leader.
  const size_t wanted = round_up((count + kGroupSequences - 1) / kGroupSequences, leaders);
  const size_t share = (total + wanted - 1) / wanted;
  std::vector<size_t> starts;
  for (size_t index = 0, steps = 0, held = 0; index < sequences.size(); ++index) {
    if (index == 0 || steps >= share || held >= kWholeGroupSteps || index - starts.back() == 2 * kGroupSequences) {
      starts.push_back(index);
      steps = held = 0;
    }
    size_t rows = 0;
    for (const AxisShape& axis : axes) rows = std::max(rows, runs_whole ? axis.length(sequences[index].length) : 0);
    steps += sequences[index].length + overhead_steps, held += rows;
  }
  starts.push_back(sequences.size());
  workers.run(starts.size() - 1, leaders, [&](size_t group, Workspace& work) {
    StepThreads step_threads{int(step_thread_count)};
    work.step_threads = &step_threads;
    std::copy_n(arrays.rows, kFirstWorkingSlot, work.callers);
    work.abandoned_flag = arrays.abandoned;
    run_group(&sequences[starts[group]], starts[group + 1] - starts[group], work);
  });
}

void Engine::run_group(const Sequence* sequences, size_t count, Workspace& work) const {
  const size_t max_rows = runs_whole ? SIZE_MAX : std::max(kMinChunkRows, kChunkFloats / widest);
  work.sequences = sequences, work.count = count;
  work.axes.resize(std::max(axes.size(), work.axes.size()));
  work.slots.resize(std::max(slots, work.slots.size()));
  for (size_t first = 0, end = 0, alive = count; first < sequences[0].length; first = end) {
    for (size_t rows = 0; end < sequences[0].length && rows < max_rows;) {
      while (sequences[alive - 1].length <= end) --alive;
      const size_t steps = std::min(sequences[alive - 1].length - end, (max_rows - rows - 1) / alive + 1);
      end += steps, rows += steps * alive;
    }
    work.is_first_chunk = first == 0;
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      if (first == 0 || axes[axis].kind <= RowKind::wanted) lay_out(work.axes[axis], axes[axis], work, first, end);
    }
    for (const auto& operation : operations) {
      if (work.abandoned()) return;
      if (work.rows(operation->target) && (!operation->at_end || end == sequences[0].length)) operation->run(work);
    }
  }
}

}  // namespace rnnserve::cpu
