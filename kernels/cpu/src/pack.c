/* Weights into panels, and rows of them back out. */
#include "gemm.h"

INLINE char *step_at(const sf_matrix *matrix, char *panel, int64_t strand_stride, int64_t step) {
    return panel + step % LAP / 2 * strand_stride + (step / LAP * 2 + step % 2) * (pair_bytes(matrix->dtype) / 2);
}

int64_t sf_packed_bytes(const sf_matrix *matrix) {
    return STRANDS * strand_bytes(matrix) + panels_of(matrix) * groups_of(matrix) * COLUMNS * sizeof(uint16_t);
}

/* The two weights of a step that has two move as one element. */
INLINE void pack_panel(const sf_matrix *matrix, const void *const *weights, int64_t panel, int64_t size) {
    const int64_t steps = steps_of(matrix);
    const int64_t share = panel_outputs(matrix), strand_stride = strand_bytes(matrix);
    const char *sources[COLUMNS] = {0};
    for (int64_t column = 0; column < COLUMNS; column++) {
        const int64_t output = panel * share + column % share;
        if (output < matrix->outputs)
            sources[stored_column(column, COLUMNS, matrix->dtype)] =
                (const char *)weights[column / share] + output * steps * size;
    }
    char *start = lap_at(matrix, panel, 0), lines[COLUMNS][CACHE_LINE] = {0};
    /* A cache line of each source row at a time: rows a power of two apart cannot all stay in L1. */
    for (int64_t first = 0; first < steps; first += CACHE_LINE / size) {
        const int64_t count = min64(CACHE_LINE / size, steps - first);
        for (int64_t column = 0; column < COLUMNS; column++)
            if (sources[column]) memcpy(lines[column], sources[column] + first * size, count * size);
        for (int64_t k = 0; k < count; k++) {
            char *step = step_at(matrix, start, strand_stride, first + k);
            for (int64_t column = 0; column < COLUMNS; column++)
                memcpy(step + column * size, lines[column] + k * size, size);
        }
    }
}

static void pack_scales(const sf_matrix *matrix, const void *const *scales, int64_t panel) {
    const int64_t share = panel_outputs(matrix), groups = groups_of(matrix);
    uint16_t *packed = scales_at(matrix, panel, 0);
    for (int64_t column = 0; column < COLUMNS; column++) {
        const int64_t output = panel * share + column % share;
        for (int64_t group = 0; group < groups && output < matrix->outputs; group++)
            packed[group * COLUMNS + stored_column(column, COLUMNS, SF_BFLOAT16)] =
                ((const uint16_t *)scales[column / share])[output * groups + group];
    }
}

void sf_pack(const sf_matrix *matrix, const void *const *weights, const void *const *scales, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t panel = 0; panel < panels_of(matrix); panel++) {
        if (element_size(matrix->dtype) == 4) pack_panel(matrix, weights, panel, 4);
        else pack_panel(matrix, weights, panel, 2);
        pack_scales(matrix, scales, panel);
    }
}

/* Through an array, as GCC 12 miscompiles a vector's subscript that is not a constant here. */
INLINE float read_column(const void *row, int64_t column, sf_dtype dtype) {
    const vec_pair pair = read_pair(row, dtype);
    float numbers[COLUMNS];
    store_vec(numbers, pair.low);
    store_vec(numbers + LANES, pair.high);
    return numbers[column];
}

INLINE float read_weight(const sf_matrix *m, int64_t panel, int64_t column, int64_t k) {
    const char *step = step_at(m, lap_at(m, panel, 0), strand_bytes(m), m->dtype < SF_INT8 ? k : k / 2);
    if (m->dtype < SF_INT8) return read_column(step, column, m->dtype);
    if (m->dtype == SF_BFLOAT16_PAIRS)
        return ((word){.bits = (uint32_t)((const uint16_t *)step)[2 * column + k % 2] << 16}).number;
    return (int8_t)step[2 * column + k % 2] * read_column(scales_at(m, panel, k / GROUP), column, SF_BFLOAT16);
}

void sf_embed(float *out, const sf_matrix *matrix, const int64_t *ids, int64_t rows) {
    const sf_matrix m = *matrix;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t k = 0; k < m.inputs; k++) *out++ = read_weight(&m, ids[row] / COLUMNS, ids[row] % COLUMNS, k);
}
