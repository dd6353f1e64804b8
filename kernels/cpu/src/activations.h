/* Activation functions. Each treats every lane alike, so an element's result does not depend on where it lies. */
#pragma once
#include "dtypes.h"

INLINE vec sigmoid_vec(vec x) { return splat(1) / (splat(1) + exp_vec(-x)); }
INLINE vec silu_vec(vec x) { return x / (splat(1) + exp_vec(-x)); }

/* Activation of kernels/types.py. A NaN fails each comparison, and so stays. */
INLINE vec apply_gate(vec gate, vec value, const sf_activation *activation) {
    const vec limit = splat(activation->limit);
    gate = blend(gate > limit, limit, gate);
    value = blend(value > limit, limit, blend(value < -limit, -limit, value));
    const vec exponent = gate * (activation->slope + activation->cubic * gate * gate);
    return gate / (splat(1) + exp_vec(-exponent)) * (value + activation->offset);
}

/* cap * tanh(x / cap) */
INLINE vec soft_cap_vec(vec x, float cap) {
    const vec power = exp_vec(x * (2 / cap));
    return (power - 1) / (power + 1) * cap;
}

/* For a few numbers, the C library is used in double. Its builds then all round to the same float. */
INLINE float sigmoid(float x) { return 1 / (1 + exp(-(double)x)); }
