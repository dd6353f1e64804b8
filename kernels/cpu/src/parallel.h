/* The layers as every thread of an OpenMP team calls them, with the same arguments. Each returns once all the threads
 * are done. */
#pragma once
#include "simd.h"

/* How many blocks have been taken from one thread's share of a product. Products use the two counts by turns. */
typedef struct {
    int64_t taken[2];
} __attribute__((aligned(2 * CACHE_LINE))) share;

/* Each thread has a copy. */
typedef struct {
    float *scratch; /* as many floats as the functions below ask for */
    share *shares;  /* one for each thread, zero at first */
    int turn;
} team;

/* A row's outputs are wanted where its mask has a bit set. The others may be left unwritten. */
typedef struct {
    const uint32_t *words; /* [masks, ceil(outputs / 32)] */
    const int64_t *rows;
} output_masks;

typedef struct {
    float *out; /* may be `residual`, but not `x` */
    const float *x;
    int64_t rows;
    const sf_matrix *matrix;
    const float *norm;
    float norm_eps;
    const float *residual;
    output_masks masks;
} product;

int64_t linear_scratch(const sf_matrix *matrix, int64_t rows, int threads);
void team_linear(team *team, product job);

int64_t attention_scratch(const sf_attention *layer, const sf_batch *batch, int threads);
void team_attend(float *out, const float *qkv, const sf_attention *layer, const sf_batch *batch, float *scratch);
