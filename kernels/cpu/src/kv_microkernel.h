/* The interface of the micro-kernels that multiply by the KV cache: queries times keys, and weights times values.
 *
 * A KV tile is a [depth, BLOCK] matrix in the cache's storage type. It is either one block's keys, as [head_dim,
 * tokens], or BLOCK dimensions of one block's values, as [tokens, dimensions]. */
#pragma once
#include "dtypes.h"

enum {
    KV_KERNEL_ROWS = 6, /* the most rows of x in one call */
    MAX_KV_TILES = 4,   /* the most KV tiles, side by side, in one call */
};

typedef struct {
    const char *tiles[MAX_KV_TILES];
    const char *prefetch[MAX_KV_TILES]; /* tiles that a later call will read */
    int64_t num_tiles, depth;
    /* One call may sum over several blocks, with the sums kept in registers. Block b lies offsets[b] bytes past
     * `tiles`, and takes the next `depth` columns of x. */
    const int64_t *offsets;          /* [num_blocks] */
    const int64_t *prefetch_offsets; /* [num_blocks], past `prefetch` */
    int64_t num_blocks;
    int overwrite;                 /* whether the sums start from zero, and not from what `sums` holds */
    int64_t sums_stride, x_stride; /* floats from one row to the next */
} kv_tile_args;

/* sums[r][BLOCK * t + c] += x[r][k] * tiles[t][k][c], for k = 0, 1, ... in that order, however the rows are grouped. */
typedef void kv_microkernel(float *sums, const float *x, const kv_tile_args *args);

/* Indexed by storage type and number of rows. */
extern kv_microkernel *const KV_MICROKERNELS[SF_FLOAT16 + 1][KV_KERNEL_ROWS + 1];
