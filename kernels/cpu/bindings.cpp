// Builds an Engine from Python, from a program, and runs it. backends/cpu.py is the only caller.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "../python.h"
#include "engine.h"
#include "movement.h"
#include "routine.h"
#include "scan.h"

namespace rnnserve::cpu {
namespace {

using Tensor = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
using Indices = nb::ndarray<const int64_t, nb::c_contig, nb::device::cpu>;

constexpr size_t kWorkWorthTheGil = 200'000;  // multiply-adds; for less, taking the GIL back could cost more
constexpr int kLinearRows = 384;              // at a time, so that a whole sequence's product can be abandoned

template <class Run>
struct Stepwise : Operation {
  explicit Stepwise(Run run) : run_(std::move(run)) {}
  void run(Workspace& work) const override { run_(work, work[source], work[target], work.rows(target)); }
  Run run_;
};

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

Table to_table(const Tensor& values) { return Table(values.data(), values.shape(0), values.shape(1)); }

Function to_function(nb::handle function) {
  return {FunctionKind(field<int>(function, "index")), field<float>(function, "alpha"), field<float>(function, "beta")};
}

Slot to_slot(nb::handle slot) {
  if (slot.is_none()) return {};
  return {field<int>(slot, "space"), field<int>(slot, "offset"), field<int>(slot, "size")};
}

// All but its weights and constants.
Stage to_stage(nb::handle from) {
  Stage stage{};
  stage.kind = StageKind(field<int>(from, "kind"));
  const nb::object options = from.attr("options"), sources = from.attr("sources");
  if (!field<bool>(options, "standard")) {
    stage.options = Custom{to_function(options.attr("gate")),   to_function(options.attr("candidate")),
                           to_function(options.attr("output")), field<float>(options, "gate_clip"),
                           field<float>(options, "state_clip"), field<bool>(options, "input_forget"),
                           field<bool>(options, "peepholes")};
  }
  for (size_t part = 0; part < nb::len(sources); ++part) stage.sources.at(part) = to_slot(sources[part]);
  stage.target = to_slot(from.attr("target"));
  stage.hidden = to_slot(from.attr("hidden"));
  stage.memory = to_slot(from.attr("memory"));
  return stage;
}

Place to_place(nb::handle place) { return {field<int>(place, "space"), field<int>(place, "offset"), field<int>(place, "stride")}; }

std::unique_ptr<RoutineStage> to_map_stage(nb::handle from) {
  auto stage = std::make_unique<MapStage>();
  stage->size = field<int>(from, "size");
  for (const nb::handle each : from.attr("instructions")) {
    Instruction instruction{field<int>(each, "opcode"), {}, to_place(each.attr("target")), {}, nullptr, nullptr};
    if (const nb::object scattered = each.attr("scattered"); !scattered.is_none()) {
      stage->add_fetch(instruction.target, field<Indices>(scattered, "spaces").data(), field<Indices>(scattered, "offsets").data());
      continue;
    }
    if (instruction.opcode < 0) instruction.function = to_function(each.attr("operator"));
    Place* operand = instruction.operands;
    for (const nb::handle place : each.attr("operands")) *operand++ = to_place(place);
    stage->instructions.push_back(instruction);
  }
  return stage;
}

class ProgramReader {
 public:
  ProgramReader(const KernelSet* kernels, nb::object axes, nb::handle in_fixed_point)
      : kernels_(kernels), axes_(axes), in_fixed_point_(in_fixed_point) {}

  std::unique_ptr<Operation> read(nb::handle from) const {
    const BufferRef target = buffer(from, "target");
    std::unique_ptr<Operation> operation = by_kind(from, field<std::string>(from.type(), "__name__"), target.width);
    operation->source = buffer(from, "source");
    operation->target = target;
    operation->at_end = field<bool>(from, "at_end");
    return operation;
  }

 private:
  BufferRef buffer(nb::handle operation, const char* name) const { return buffer(operation.attr(name)); }

  BufferRef buffer(const nb::object& from) const {
    if (from.is_none()) return {};
    return {field<int>(from, "slot"), nb::cast<int>(axes_.attr("index")(from.attr("axis"))), field<int>(from, "width")};
  }

  // A weight of `owner`, which is `operation` or a part of it. It is [gates, units, depth], or [units, depth].
  PackedMatrix packed(nb::handle operation, nb::handle owner, const char* weight_name = "weight", const char* bias_name = "bias") const {
    const nb::object floats = owner.attr(weight_name);
    if (floats.is_none()) return {};
    Tensor weight = nb::cast<Tensor>(floats), scales;
    const size_t last = weight.ndim() - 1;
    FixedPointWeight fixed{};
    if (const nb::object form = in_fixed_point_(operation, floats); !form.is_none()) {
      scales = field<Tensor>(form, "scales");
      fixed = {fixed_point_kernels(kernels_->lanes), scales.data(), field<float>(form, "top"), int(weight.shape(last))};
      weight = field<Tensor>(form, "pairs");
    }
    const size_t gates = last == 2 ? weight.shape(0) : 1;
    const Tensor bias = field<Tensor>(owner, bias_name);
    return PackedMatrix(weight.data(), bias.data(), gates, weight.shape(last - 1), weight.shape(last), kernels_->lanes, fixed);
  }

  std::unique_ptr<Operation> by_kind(nb::handle from, const std::string& kind, int width) const {
    const KernelSet* const kernels = kernels_;
    const auto number = [&](const char* name) { return field<int>(from, name); };
    const auto table = [&](const char* name) { return to_table(field<Tensor>(from, name)); };
    const auto stepwise = [&](auto run) { return std::make_unique<Stepwise<decltype(run)>>(std::move(run)); };
    if (kind == "FusedScan") return scan(from);
    if (kind == "Run") return routine(from);
    if (kind == "Copy") {
      auto copy = std::make_unique<Copy>();
      copy->width = number("width"), copy->source_column = number("source_column"), copy->target_column = number("target_column");
      copy->repeat = field<bool>(from, "repeat"), copy->at_start = field<bool>(from, "at_start");
      return copy;
    }
    if (kind == "Window") {
      auto windows = std::make_unique<Windows>();
      windows->window = {number("size"), number("stride"), number("dilation"), number("padding"), Anchor(number("anchor"))};
      windows->combine = Combine(number("combine")), windows->history_at = number("history_at");
      windows->interleave = field<bool>(from, "interleave");
      return windows;
    }
    if (kind == "Accumulate") {
      auto reduce = std::make_unique<Accumulate>();
      reduce->combine = Combine(number("combine")), reduce->accumulator_at = number("accumulator_at");
      reduce->mask = buffer(from, "mask"), reduce->scores = buffer(from, "scores");
      return reduce;
    }
    if (kind == "Gather") {
      return stepwise([width, table = table("table")](Workspace&, Rows in, Rows out, int rows) {
        for (int row = 0; row < rows; ++row) {
          uint32_t token;
          std::memcpy(&token, in[row], sizeof token);
          std::copy_n(table.rows()[token], width, out[row]);
        }
      });
    }
    if (kind == "Matmul") {
      return stepwise([kernels, matrix = packed(from, from)](Workspace& work, Rows in, Rows out, int rows) {
        for (int row = 0; row < rows && !work.abandoned(); row += kLinearRows) {
          work.multiply(*kernels, matrix, {in[row], in.stride}, std::min(kLinearRows, rows - row), {out[row], out.stride});
        }
      });
    }
    require(kind == "AddPositions", "unknown operation");
    return stepwise([=, table = table("table"), axis = buffer(from, "source").axis](Workspace& work, Rows in, Rows out, int) {
      for (size_t index = 0; index < work.count; ++index) {
        const Span span = work.axes[axis].spans[index];
        for (int64_t step = span.first; step < span.end; ++step) {
          const size_t row = work.axes[axis].row(index, step);
          const float* const encoding = table.rows()[work.sequences[index].position + step];
          std::transform(in[row], in[row] + width, encoding, out[row], std::plus<float>());
        }
      }
    });
  }

  std::unique_ptr<Operation> routine(nb::handle operation) const {
    auto routine = std::make_unique<Routine>();
    const nb::object from = operation.attr("routine"), states = from.attr("states");
    for (const nb::handle each : from.attr("stages")) {
      routine->stages.push_back(nb::hasattr(each, "instructions") ? to_map_stage(each) : vector_stage(operation, each, *routine));
    }
    for (const nb::handle each : operation.attr("buffers")) routine->buffers.push_back(buffer(nb::borrow(each)));
    for (const size_t at : field<std::vector<size_t>>(operation, "states_at")) {
      const auto place = nb::cast<std::vector<size_t>>(states[routine->states.size()]);
      routine->states.push_back({at, place[0], place[1]});
    }
    const Tensor constants = field<Tensor>(from, "constants");
    routine->kernels = kernels_, routine->constants = Table(constants.data(), 1, constants.size());
    routine->state_size = field<size_t>(from, "state_size"), routine->scratch_size = field<size_t>(from, "scratch_size");
    routine->registers = field<size_t>(from, "registers"), routine->reverse = field<bool>(operation, "reverse");
    return routine;
  }

  std::unique_ptr<RoutineStage> vector_stage(nb::handle operation, nb::handle from, Routine& routine) const {
    const nb::object term = from.attr("term");
    const Place source = to_place(from.attr("source")), target = to_place(from.attr("target"));
    if (!nb::hasattr(term, "weight")) {
      auto stage = std::make_unique<ReduceStage>();
      const Operator kind = field<std::string>(term, "operator") == "add" ? Operator::add : Operator::maximum;
      const int inner = field<int>(term, "inner");
      stage->source = source, stage->target = target;
      stage->shape = {kind, field<int>(term, "size") / inner, field<int>(term, "count"), inner, field<bool>(from, "squares")};
      return stage;
    }
    auto stage = std::make_unique<DotStage>();
    stage->source = source, stage->target = target;
    stage->matrix = packed(operation, term);
    const Packed& weight = stage->matrix.packed();
    routine.weight_count += field<Tensor>(term, "weight").size();
    routine.members = std::max(routine.members, StepThreads::members_for(weight, weight.strips, 1));
    return stage;
  }

  std::unique_ptr<Operation> scan(nb::handle from) const {
    auto scan = std::make_unique<Scan>();
    const nb::object cell = from.attr("cell");
    nb::object constants = nb::none();
    auto table = std::make_shared<const Table>();
    size_t widest = 0;
    for (const nb::handle each : cell.attr("stages")) {
      Stage& stage = scan->stages.emplace_back(to_stage(each));
      stage.input_weight = packed(from, each, "input_weight", "input_bias"), stage.weight = packed(from, each);
      if (const nb::object own = each.attr("constants"); !own.is_none() && !own.is(constants)) {
        constants = own, table = std::make_shared<const Table>(to_table(nb::cast<Tensor>(own)));
      }
      stage.constants = table;
      widest = std::max(widest, stage.weight.width());
      const Packed& weight = stage.weight.packed();
      // Fewer than could share it, since they have to beat one thread that looks ahead.
      scan->members = std::max(scan->members, StepThreads::members_for(weight, weight.strips, 1) * 2 / 3);
    }
    scan->kernels = kernels_, scan->zeros = Buffer(widest);
    scan->reverse = field<bool>(from, "reverse"), scan->skips = field<bool>(cell, "skips");
    scan->hidden_size = field<size_t>(cell, "hidden_size"), scan->cell_size = field<size_t>(cell, "cell_size");
    scan->scratch_size = field<size_t>(cell, "scratch_size");
    scan->hidden_at = field<size_t>(from, "hidden_at"), scan->cell_at = field<size_t>(from, "cell_at");
    scan->target_column = field<int>(from, "target_column"), scan->elapsed = buffer(from, "elapsed");
    scan->band = scan->choose_band();
    return scan;
  }

  const KernelSet* kernels_;
  nb::object axes_;
  nb::handle in_fixed_point_;  // from an operation and one of its weights: a FixedPoint, or None for float32
};

void construct(Engine* memory, const std::string& variant, int threads, int whole_cores, nb::handle program, nb::handle in_fixed_point) {
  const auto sets = available_kernels();
  const auto found = std::find_if(sets.begin(), sets.end(), [&](const KernelSet* set) { return variant == set->name; });
  require(found != sets.end(), "this CPU lacks those kernels");
  std::vector<std::unique_ptr<Operation>> operations;  // first, since packing weights may run out of memory
  const ProgramReader reader(*found, program.attr("axes"), in_fixed_point);
  for (const nb::handle operation : program.attr("operations")) operations.push_back(reader.read(operation));

  Engine& engine = *new (memory) Engine();
  engine.kernels = *found, engine.threads = threads, engine.operations = std::move(operations);
  for (const auto& operation : engine.operations) engine.members = std::max(engine.members, operation->members);
  engine.whole_cores = std::max(1, whole_cores);
  engine.slots = field<size_t>(program, "slots"), engine.widest = field<size_t>(program, "widest");
  for (const nb::handle axis : program.attr("axes")) {
    const nb::object time = axis.attr("time");
    engine.axes.push_back({RowKind(field<int>(axis, "kind")), field<int64_t>(time, "offset"), field<int64_t>(time, "stride")});
  }
  const nb::object signature = program.attr("signature");
  const auto size = [&](const char* name) { return field<size_t>(signature, name); };
  const auto has = [&](const char* name) { return !signature.attr(name).is_none(); };
  engine.input_columns = size("input_columns"), engine.output_columns = size("output_columns");
  engine.state_size = size("state_size"), engine.accumulator_size = size("accumulator_size");
  engine.work_per_step = size("work_per_step"), engine.overhead_steps = size("overhead_steps");
  engine.runs_whole = field<bool>(signature, "runs_whole");
  if (has("max_position")) engine.max_position = size("max_position");
  if (has("shortest")) engine.shortest = field<size_t>(signature.attr("shortest"), "steps");
  if (has("longest")) engine.longest = field<size_t>(signature.attr("longest"), "steps");
  for (const nb::handle port : signature.attr("inputs")) {
    if (port.attr("vocabulary_size").is_none()) continue;
    engine.vocabularies.emplace_back(field<size_t>(port.attr("columns"), "start"), field<uint32_t>(port, "vocabulary_size"));
  }
}

// Python has checked the request. What is checked again here is whatever memory safety rests on.
void advance(const Engine& engine, nb::handle steps, const std::vector<size_t>& lengths, const std::vector<size_t>& keep,
             nb::handle timespans, nb::handle states, const std::vector<size_t>& positions, nb::handle accumulators,
             nb::handle outputs, nb::handle abandoned) {
  const size_t count = lengths.size();
  require(count > 0 && keep.size() == count && positions.size() == count, "each row needs a length, keep and position");
  const ArrayView step_view(steps, 'f'), timespan_view(timespans, 'f'), abandoned_view(abandoned, 'B');
  const ArrayView state_view(states, 'f', kWritable), accumulator_view(accumulators, 'd', kWritable), output_view(outputs, 'f', kWritable);
  require(abandoned.is_none() || abandoned_view.size() == 1, "the flag is one byte");
  require(state_view.size() == count * engine.state_size, "states have the wrong size");
  require(accumulator_view.size() == count * engine.accumulator_size, "accumulators have the wrong size");

  std::vector<Sequence> sequences(count);
  size_t total = 0, kept = 0;
  for (size_t row = 0; row < count; total += lengths[row], kept += keep[row++]) {
    require(lengths[row] >= engine.shortest && lengths[row] <= std::min(engine.longest, step_view.size()), "a length is out of range");
    require(positions[row] <= engine.max_position && lengths[row] <= engine.max_position - positions[row], "past max_position");
    require(!engine.runs_whole || positions[row] == 0, "the sequence is not whole");
    require(keep[row] <= output_view.size() && (kept + keep[row]) * engine.output_columns <= output_view.size(), "outputs are too small");
    sequences[row] = {lengths[row], keep[row], positions[row], row, total, kept, accumulator_view.data<double>() + row * engine.accumulator_size};
  }
  require(step_view.size() == total * engine.input_columns, "steps have the wrong size");
  require(timespans.is_none() || timespan_view.size() == total, "timespans have the wrong size");
  for (const auto& [column, size] : engine.vocabularies) {
    for (size_t at = column; at < step_view.size(); at += engine.input_columns) {
      require(step_view.data<uint32_t>()[at] < size, "a token is outside the vocabulary");
    }
  }
  float one = 1;
  const Arrays arrays{{{step_view.data<float>(), engine.input_columns},
                       timespans.is_none() ? Rows{&one, 0} : Rows{timespan_view.data<float>(), 1},
                       {state_view.data<float>(), engine.state_size},
                       {output_view.data<float>(), engine.output_columns}},
                      abandoned_view.data<uint8_t>()};
  const ReleaseGilIf release((total + count * engine.overhead_steps) * engine.work_per_step >= kWorkWorthTheGil);
  engine.advance(arrays, sequences);
}

}  // namespace
}  // namespace rnnserve::cpu

void rnnserve::bind_cpu(nb::module_& module) {
  using namespace cpu;
  module.def("available_variants", [] {
    std::vector<std::string> names;
    for (const KernelSet* set : available_kernels()) names.emplace_back(set->name);
    return names;
  });
  nb::class_<Engine>(module, "Engine")
      .def("__init__", construct)
      .def("advance", advance, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none());
}
