// Runs kernel launches that arrive on standard input: see worker.py. Each CUDA thread is a fiber.
//
// A warp runs as far as it can before the next one starts, and so does a block, in an order that is shuffled at
// every barrier. A missing barrier therefore gives a wrong answer rather than a rare one. Each buffer and each block's
// shared memory is an allocation of exactly its size, which AddressSanitizer guards.
#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "cuda.h"

Index threadIdx, blockIdx, blockDim, gridDim;
float4 shared_quads[];

namespace emulator {
namespace {

constexpr unsigned warp_size = 32;
constexpr size_t stack_bytes = 64 << 10;

using JumpBuffer = void* [5];

struct Fiber {
  JumpBuffer resume;
  Wait waiting;
  int line, distance;
  Word offered, received;
};

struct Block {
  Index index;
  Fiber** threads;
  void* shared;
};

std::vector<Fiber*> fibers;
Fiber* running;
JumpBuffer scheduler;
void (*kernel)(const Word*);
std::vector<Word> arguments;
std::mt19937 random_order;

[[noreturn]] void fail(const char* problem) {
  std::fprintf(stderr, "emulator: %s (block %u, %u)\n", problem, blockIdx.x, blockIdx.y);
  std::_Exit(1);
}

// Not swapcontext, which makes two system calls each time.
[[gnu::noipa]] void jump(JumpBuffer to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] void switch_to(JumpBuffer from, JumpBuffer to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void fiber_main() {
  for (;;) {
    wait(Wait::finished, 0);
    kernel(arguments.data());
  }
}

[[gnu::noipa]] void add_fiber() {
  static ucontext_t context;
  getcontext(&context);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  context.uc_stack.ss_sp = mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  context.uc_stack.ss_size = stack_bytes;
  if (context.uc_stack.ss_sp == MAP_FAILED) fail("no memory for a fiber");
  makecontext(&context, fiber_main, 0);
  fibers.push_back(running = new Fiber{});
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random_order);
  return order;
}

Wait common_wait(Fiber* const* threads, size_t count) {
  for (size_t k = 1; k < count; ++k) {
    if (threads[k]->waiting != threads[0]->waiting || threads[k]->line != threads[0]->line) {
      fail("divergence: threads wait at different barriers or shuffles, or some have left");
    }
  }
  return threads[0]->waiting;
}

void run_warp(const Block& block, unsigned warp) {
  Fiber** lanes = block.threads + warp * warp_size;
  const unsigned count = std::min(warp_size, blockDim.x - warp * warp_size), first = random_order() % count;
  for (;;) {
    for (unsigned k = 0; k < count; ++k) {
      const unsigned lane = (first + k) % count;
      threadIdx = {warp * warp_size + lane, 0};
      switch_to(scheduler, (running = lanes[lane])->resume);
    }
    if (common_wait(lanes, count) != Wait::shuffle) return;
    if (count != warp_size) fail("a shuffle in a part of a warp");
    for (unsigned lane = 0; lane < count; ++lane) lanes[lane]->received = lanes[lane ^ lanes[lane]->distance]->offered;
  }
}

// Until the block finishes or waits for the grid.
void run_block(const Block& block) {
  blockIdx = block.index;
  emulated_shared = static_cast<decltype(emulated_shared)>(block.shared);
  do {
    for (unsigned warp : shuffled((blockDim.x + warp_size - 1) / warp_size)) run_warp(block, warp);
  } while (common_wait(block.threads, blockDim.x) == Wait::block);
}

// Filled with NaN, as floats or doubles.
void* allocate(size_t bytes) {
  void* memory;
  if (posix_memalign(&memory, 256, bytes)) fail("no memory for a buffer");
  return std::memset(memory, 0xff, bytes);
}

void run_grid(size_t shared_bytes, bool cooperative) {
  const std::vector<unsigned> order = shuffled(gridDim.x * gridDim.y);
  const size_t resident = cooperative ? order.size() : 1, threads = resident * blockDim.x;
  while (fibers.size() < threads) add_fiber();
  for (size_t first = 0; first < order.size(); first += resident) {
    std::vector<Block> blocks;
    for (size_t k = 0; k < resident; ++k) {
      const unsigned number = order[first + k];
      blocks.push_back({{number % gridDim.x, number / gridDim.x}, &fibers[k * blockDim.x], allocate(shared_bytes)});
    }
    for (;;) {
      for (unsigned k : shuffled(resident)) run_block(blocks[k]);
      if (common_wait(fibers.data(), threads) == Wait::finished) break;
      if (!cooperative) fail("a grid barrier in a launch that is not cooperative");
    }
    for (const Block& block : blocks) std::free(block.shared);
  }
}

void read(void* into, size_t bytes) {
  if (std::fread(into, 1, bytes, stdin) != bytes) std::_Exit(0);
}

Word read_word() {
  Word word;
  read(&word, sizeof word);
  return word;
}

std::string read_text() {
  std::string text(read_word(), '\0');
  read(text.data(), text.size());
  return text;
}

void serve_launch() {
  void* library = dlopen(read_text().c_str(), RTLD_NOW);
  if (!library) fail(dlerror());
  kernel = reinterpret_cast<decltype(kernel)>(dlsym(library, read_text().c_str()));
  gridDim.x = read_word(), gridDim.y = read_word(), blockDim = {unsigned(read_word()), 1};
  const Word shared_bytes = read_word(), cooperative = read_word();
  random_order.seed(read_word());

  struct Buffer { char* data; Word bytes, written; };
  std::vector<Buffer> buffers(read_word());
  for (Buffer& buffer : buffers) {
    buffer.bytes = read_word(), buffer.written = read_word();
    read(buffer.data = static_cast<char*>(allocate(buffer.bytes)), buffer.bytes);
  }
  arguments.resize(read_word());
  for (Word& argument : arguments) {
    const Word buffer = read_word();  // counted from 1; 0 for a plain value
    argument = read_word() + (buffer ? reinterpret_cast<Word>(buffers[buffer - 1].data) : 0);
  }

  run_grid(shared_bytes, cooperative);

  for (const Buffer& buffer : buffers) {
    if (buffer.written) std::fwrite(buffer.data, 1, buffer.bytes, stdout);
    std::free(buffer.data);
  }
  std::fputc('.', stdout);
  std::fflush(stdout);
}

}  // namespace

void wait(Wait what, int line) {
  running->waiting = what, running->line = line;
  switch_to(running->resume, scheduler);
}

Word shuffle_xor(unsigned mask, Word value, int distance, int line) {
  if (mask != 0xffffffffu || unsigned(distance) >= warp_size) fail("only shuffles of a whole warp are emulated");
  running->offered = value, running->distance = distance;
  wait(Wait::shuffle, line);
  return running->received;
}

}  // namespace emulator

int main() {
  for (;;) emulator::serve_launch();
}
