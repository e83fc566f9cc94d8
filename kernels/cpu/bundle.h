// Bundle<N>: N vectors as one number type. A gate is a long chain of dependent instructions, and a core cannot look
// far enough ahead to overlap many of them; through this type, the compiler interleaves N chains.
#pragma once

#include "simd.h"

namespace rnnserve::cpu {
namespace {

template <int N>
struct Bundle {
  Vector parts[N];
  Bundle() = default;
  RNNSERVE_INLINE explicit Bundle(float value) {
    RNNSERVE_UNROLL for (int k = 0; k < N; ++k) parts[k] = Vector(value);
  }
};

#define RNNSERVE_EACH(signature, part)                                  \
  template <int N>                                                      \
  RNNSERVE_INLINE Bundle<N> signature {                                 \
    Bundle<N> result;                                                   \
    RNNSERVE_UNROLL for (int k = 0; k < N; ++k) result.parts[k] = part; \
    return result;                                                      \
  }

template <int N> using In = const Bundle<N>&;

RNNSERVE_EACH(operator+(In<N> a, In<N> b), a.parts[k] + b.parts[k])
RNNSERVE_EACH(operator-(In<N> a, In<N> b), a.parts[k] - b.parts[k])
RNNSERVE_EACH(operator*(In<N> a, In<N> b), a.parts[k] * b.parts[k])
RNNSERVE_EACH(operator/(In<N> a, In<N> b), a.parts[k] / b.parts[k])
RNNSERVE_EACH(operator-(In<N> x), -x.parts[k])
RNNSERVE_EACH(multiply_add(In<N> a, In<N> b, In<N> c), multiply_add(a.parts[k], b.parts[k], c.parts[k]))
RNNSERVE_EACH(if_above(In<N> x, In<N> limit, In<N> a, In<N> b), if_above(x.parts[k], limit.parts[k], a.parts[k], b.parts[k]))
RNNSERVE_EACH(at_least(In<N> x, In<N> low), at_least(x.parts[k], low.parts[k]))
RNNSERVE_EACH(at_most(In<N> x, In<N> high), at_most(x.parts[k], high.parts[k]))
RNNSERVE_EACH(magnitude(In<N> x), magnitude(x.parts[k]))
RNNSERVE_EACH(exponential(In<N> x), exponential(x.parts[k]))
RNNSERVE_EACH(sigmoid(In<N> x), sigmoid(x.parts[k]))
RNNSERVE_EACH(hyperbolic_tangent(In<N> x), hyperbolic_tangent(x.parts[k]))
RNNSERVE_EACH(apply_rare(Function function, Bundle<N> x), apply_rare(function, x.parts[k]))
RNNSERVE_EACH(load_bundle(const float* from, int stride), load(from + k * stride))

template <int N>
RNNSERVE_INLINE void store(float* to, In<N> x) {
  RNNSERVE_UNROLL for (int k = 0; k < N; ++k) store(to + k * kLanes, x.parts[k]);
}

}  // namespace
}  // namespace rnnserve::cpu
