/* The layout of packed weights, and the interface of the GEMM micro-kernels.
 *
 * The GEMM is out[M, N] = x[M, K] * weight[N, K]^T, for M rows, N outputs and K inputs. Its units are:
 *
 *   tile     Up to TILE_ROWS rows of x. A micro-kernel multiplies one tile by one panel.
 *   panel    The weights of PANEL_WIDTH outputs. In a gated matrix, LANES outputs of each of the two parts.
 *   k-step   The inputs in one 32-bit word of packed activations: one float, or two 16-bit numbers. Activations are
 *            bfloat16 for SF_BFLOAT16_PAIRS, and int16 with a scale for each group for SF_INT8.
 *   k-block  K_BLOCK consecutive k-steps, of which each stream holds two.
 *   stream   One of STREAMS regions of the packed weights, which lie far apart. A core gets more memory bandwidth by
 *            reading four places at once than by reading one.
 *
 * The packed weights are [STREAMS, panels, k_blocks, 2 k-steps, PANEL_WIDTH]. For int8 the scales follow, as bfloat16
 * [panels, groups, PANEL_WIDTH]. quant.h has the layout of the other quantized formats. */
#pragma once
#include "dtypes.h"

enum {
    PANEL_WIDTH = 2 * LANES,
    STREAMS = 4,
    K_BLOCK = 2 * STREAMS,
    K_BLOCKS_PER_GROUP = GROUP / 2 / K_BLOCK, /* at two inputs a k-step */
    /* With two accumulators a row, a full tile takes three quarters of the vector registers. */
    TILE_ROWS = VECTOR_REGISTERS * 3 / 4 / 2,
    N_BLOCK_PANELS = 4, /* the most panels that are multiplied as one block */
};

/* Calls DO(rows, ...) for each number of rows that a tile can have. */
#define FOR_ROWS_1_TO_6(DO, ...) \
    DO(1, __VA_ARGS__) DO(2, __VA_ARGS__) DO(3, __VA_ARGS__) DO(4, __VA_ARGS__) DO(5, __VA_ARGS__) DO(6, __VA_ARGS__)
#define FOR_ROWS_7_TO_12(DO, ...) \
    DO(7, __VA_ARGS__) DO(8, __VA_ARGS__) DO(9, __VA_ARGS__) DO(10, __VA_ARGS__) DO(11, __VA_ARGS__) DO(12, __VA_ARGS__)
#if LANES == 8
#define FOR_EACH_ROW_COUNT FOR_ROWS_1_TO_6
#else
#define FOR_EACH_ROW_COUNT(...) FOR_ROWS_1_TO_6(__VA_ARGS__) FOR_ROWS_7_TO_12(__VA_ARGS__)
#endif

typedef union {
    float value;
    int32_t bits;
} word32;

INLINE int64_t outputs_per_panel(const sf_matrix *m) { return m->gated ? LANES : PANEL_WIDTH; }
INLINE int64_t num_panels(const sf_matrix *m) { return ceil_div(m->outputs, outputs_per_panel(m)); }
INLINE int64_t num_groups(const sf_matrix *m) { return m->dtype == SF_INT8 ? ceil_div(m->inputs, GROUP) : 0; }

INLINE int64_t num_k_steps(const sf_matrix *m) {
    if (m->dtype == SF_INT8) return num_groups(m) * GROUP / 2;
    return m->dtype == SF_BFLOAT16_PAIRS ? ceil_div(m->inputs, 2) : m->inputs;
}

INLINE int64_t num_k_blocks(const sf_matrix *m) { return ceil_div(num_k_steps(m), K_BLOCK); }

/* The bytes of a panel's k-block in one stream. */
INLINE int64_t k_block_bytes(sf_dtype dtype) { return 2 * PANEL_WIDTH * element_size(dtype); }
INLINE int64_t stream_bytes(const sf_matrix *m) { return num_panels(m) * num_k_blocks(m) * k_block_bytes(m->dtype); }

/* The address of a panel's k-block in the first stream. */
INLINE char *k_block_at(const sf_matrix *m, int64_t panel, int64_t k_block) {
    return (char *)m->panels + (panel * num_k_blocks(m) + k_block) * k_block_bytes(m->dtype);
}

INLINE uint16_t *scales_at(const sf_matrix *m, int64_t panel, int64_t group) {
    return (uint16_t *)((char *)m->panels + STREAMS * stream_bytes(m)) + (panel * num_groups(m) + group) * PANEL_WIDTH;
}

typedef struct {
    int64_t first, count;
} range;

/* The activations, in the layout that the micro-kernels read. */
typedef struct {
    word32 *words; /* for each tile, [k_blocks, the tile's rows, K_BLOCK], or the strips of quant.h */
    float *scales; /* for each tile, [groups, the tile's rows]; for int8 */
    int64_t rows, tiles, row_words, groups;
} packed_rows;

/* The first row of a tile. The rows are divided evenly among the tiles. */
INLINE int64_t tile_start(const packed_rows *packed, int64_t tile) { return packed->rows * tile / packed->tiles; }

/* A row of activations, to which an RMS norm is applied as it is read. */
typedef struct {
    const float *x;
    int64_t inputs;
    const float *norm; /* or NULL */
    float rms_scale;
} normed_row;

/* Reads `count` activations from `start`, with zeros past the row's end. `count` is a multiple of LANES. */
INLINE void read_normed(float *values, const normed_row *row, int64_t start, int count) {
    for (int64_t i = start; i < start + count; i += LANES) {
        vec v = load_partial(row->x + i, row->inputs - i, 0);
        if (row->norm) v = v * row->rms_scale * load_partial(row->norm + i, row->inputs - i, 0);
        store_vec(values + i - start, v);
    }
}

/* Compares magnitudes as bits, so that NaN is the largest. */
INLINE float max_magnitude(const float *values, int count) {
    uint32_t max_bits = 0;
    for (int i = 0; i < count; i++) {
        const uint32_t magnitude = ((word32){.value = values[i]}).bits & 0x7fffffff;
        max_bits = magnitude > max_bits ? magnitude : max_bits;
    }
    return ((word32){.bits = max_bits}).value;
}

/* One tile and one panel, over a run of k-blocks. */
typedef struct {
    int64_t k_blocks;
    int64_t stream_stride;   /* in bytes */
    const char *weights;     /* the first k-block, in the first stream */
    const word32 *x;         /* [k_blocks, rows, K_BLOCK] */
    const uint16_t *scales;  /* [groups, PANEL_WIDTH], for int8 */
    const float *x_scales;   /* [groups, rows], for int8 */
    const char *prefetch;    /* weights to prefetch, at this offset in every stream */
    int64_t prefetch_stride; /* the bytes by which `prefetch` advances with each k-block */
} gemm_tile_args;

/* Adds the product to sums [rows, PANEL_WIDTH], in the order of the inputs. That order makes the GEMM batch-invariant:
 * an output's chain of operations is the same however the rows are tiled and wherever K is split. */
typedef void gemm_microkernel(float *sums, const gemm_tile_args *args);

/* Indexed by storage type and number of rows. */
extern gemm_microkernel *const GEMM_MICROKERNELS[SF_QUANTIZED][TILE_ROWS + 1];
