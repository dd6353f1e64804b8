/* How weights lie in memory, and the product of a few rows with them.
 *
 * A panel is COLUMNS outputs. A step is what a panel has for one word of a row of activations: one input, or two if
 * the activations have 16 bits. Those of int8 are integers, with a scale for each group. A panel deals its steps, two
 * at a time, to strands that lie far apart, as a core that reads four places at once gets more from memory than one
 * that reads a single place. A lap is a pair of steps from each strand. So the weights are [STRANDS, panels, laps, 2,
 * COLUMNS], and for int8 the scales follow, as bfloat16 [panels, groups, COLUMNS]. A gated panel has LANES outputs of
 * each part. */
#pragma once
#include "dtypes.h"

enum {
    COLUMNS = 2 * LANES,
    STRANDS = 4,
    LAP = 2 * STRANDS,
    GROUP_LAPS = GROUP / 2 / LAP,
    /* Two sums for each row take three quarters of the registers. */
    TILE_ROWS = LANES == 16 ? 12 : 6,
};

typedef union {
    float number;
    int32_t bits;
} word;

INLINE int64_t pair_bytes(sf_dtype dtype) { return 2 * COLUMNS * element_size(dtype); }
INLINE int64_t panel_outputs(const sf_matrix *m) { return m->gated ? LANES : COLUMNS; }
INLINE int64_t panels_of(const sf_matrix *m) { return ceil_div(m->outputs, panel_outputs(m)); }
INLINE int64_t groups_of(const sf_matrix *m) { return m->dtype == SF_INT8 ? ceil_div(m->inputs, GROUP) : 0; }

INLINE int64_t steps_of(const sf_matrix *m) {
    if (m->dtype == SF_INT8) return groups_of(m) * GROUP / 2;
    return m->dtype == SF_BFLOAT16_PAIRS ? ceil_div(m->inputs, 2) : m->inputs;
}

INLINE int64_t laps_of(const sf_matrix *m) { return ceil_div(steps_of(m), LAP); }
INLINE int64_t strand_bytes(const sf_matrix *m) { return panels_of(m) * laps_of(m) * pair_bytes(m->dtype); }

/* In the first strand. */
INLINE char *lap_at(const sf_matrix *m, int64_t panel, int64_t lap) {
    return (char *)m->panels + (panel * laps_of(m) + lap) * pair_bytes(m->dtype);
}

INLINE uint16_t *scales_at(const sf_matrix *m, int64_t panel, int64_t group) {
    return (uint16_t *)((char *)m->panels + STRANDS * strand_bytes(m)) + (panel * groups_of(m) + group) * COLUMNS;
}

/* Some laps of one panel, times a tile of rows. */
typedef struct {
    int64_t laps, strand_stride;
    const char *weights;
    const word *x;          /* [laps, rows, LAP] */
    const uint16_t *scales; /* [groups, COLUMNS] */
    const float *x_scales;  /* [groups, rows] */
    const char *ahead;      /* what to prefetch meanwhile, in each strand */
    int64_t ahead_stride;
} tile_task;

/* Adds the product to sums [rows, COLUMNS], in the order of the inputs. That is what makes it row-invariant: how rows
 * are grouped and where laps are cut never changes an output's chain of operations. */
typedef void tile_product(float *sums, const tile_task *task);

/* Indexed by storage type and number of rows. */
extern tile_product *const TILE_PRODUCTS[SF_DTYPES][TILE_ROWS + 1];
