// Multiply-adds on registers alone: the most arithmetic that a core does with vectors of LANES floats.
using Vector = float __attribute__((vector_size(4 * LANES)));

// Returns a value that depends on all the work, so that the compiler keeps it.
extern "C" float multiply_add(long rounds, float factor) {
  Vector sums[CHAINS];
  const Vector factors = Vector{} + factor;
  for (int chain = 0; chain < CHAINS; ++chain) sums[chain] = factors * float(chain + 3);
  for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 32
    for (Vector& sum : sums) sum = sum * factors + factors;
  }
  float total = 0;
  for (const Vector& sum : sums)
    for (int lane = 0; lane < LANES; ++lane) total += sum[lane];
  return total;
}
