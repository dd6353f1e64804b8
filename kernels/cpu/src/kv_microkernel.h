/* Products with the KV cache. A sheet is [depth, BLOCK] stored numbers: a block's keys, or 16 dims of its values. */
#pragma once
#include "dtypes.h"

enum { SHEET_ROWS = 6, MOST_SHEETS = 4 };

typedef struct {
    const char *sheets[MOST_SHEETS], *ahead[MOST_SHEETS]; /* the second are prefetched meanwhile */
    int64_t count, depth;
    /* The sums may stay in registers over several blocks, each these bytes on from the sheets and `depth` on in x. */
    const int64_t *offsets, *offsets_ahead;
    int64_t blocks;
    int starts_sums; /* they hold nothing yet */
    int64_t sums_stride, x_stride;
} sheet_task;

/* sums[r][BLOCK * s + c] += x[r][k] * sheets[s][k][c] for k = 0, 1, ... in that order, however rows are grouped. */
typedef void sheet_product(float *sums, const float *x, const sheet_task *task);

/* Indexed by storage type and number of rows. */
extern sheet_product *const SHEET_PRODUCTS[SF_FLOAT16 + 1][SHEET_ROWS + 1];
