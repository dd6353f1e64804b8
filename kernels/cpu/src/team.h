/* The layers as every thread of an OpenMP team calls them, with the same arguments. Each returns once all the threads
 * are done. `scratch` is shared, and has as many floats as the function beside it says. */
#pragma once
#include "api.h"

int64_t linear_scratch(const sf_matrix *matrix, int64_t rows, int threads);
/* `out` may be `residual`, but not `x`. */
void team_linear(float *out, const float *x, int64_t rows, const sf_matrix *matrix, const float *norm, float norm_eps,
                 const float *residual, float *scratch);

int64_t attention_scratch(const sf_attention *layer, const sf_batch *batch, int threads);
void team_attend(float *out, const float *qkv, const sf_attention *layer, const sf_batch *batch, float *scratch);
