/* Packs weights into the layout of gemm.h, and reads rows back out of it for the embedding lookup. */
#include "quant.h"

/* The address of a k-step's PANEL_WIDTH elements. `panel` is the panel's start in the first stream. */
INLINE char *k_step_at(const sf_matrix *matrix, char *panel, int64_t stream_stride, int64_t k_step) {
    return panel + k_step % K_BLOCK / 2 * stream_stride +
           (k_step / K_BLOCK * 2 + k_step % 2) * (k_block_bytes(matrix->dtype) / 2);
}

int64_t sf_packed_bytes(const sf_matrix *matrix) {
    if (matrix->dtype == SF_QUANTIZED) return quant_packed_bytes(matrix);
    return STREAMS * stream_bytes(matrix) + num_panels(matrix) * num_groups(matrix) * PANEL_WIDTH * sizeof(uint16_t);
}

/* Transposes one panel's weight rows into k-steps. Where a k-step has two inputs, their weights move as one element
 * of `size` bytes. */
INLINE void pack_panel(const sf_matrix *matrix, const void *const *weights, int64_t panel, int64_t size) {
    const int64_t k_steps = num_k_steps(matrix);
    const int64_t panel_outputs = outputs_per_panel(matrix);
    const int64_t stream_stride = stream_bytes(matrix);
    const char *source_rows[PANEL_WIDTH] = {0}; /* by stored column; NULL past the last output */
    for (int64_t column = 0; column < PANEL_WIDTH; column++) {
        const int64_t output = panel * panel_outputs + column % panel_outputs;
        if (output < matrix->outputs)
            source_rows[stored_column(column, PANEL_WIDTH, matrix->dtype)] =
                (const char *)weights[column / panel_outputs] + output * k_steps * size;
    }
    char *panel_start = k_block_at(matrix, panel, 0);
    /* Copy a cache line of each source row at a time, because rows a power of two apart cannot all stay in L1. */
    char lines[PANEL_WIDTH][CACHE_LINE] = {0};
    for (int64_t first = 0; first < k_steps; first += CACHE_LINE / size) {
        const int64_t count = min64(CACHE_LINE / size, k_steps - first);
        for (int64_t column = 0; column < PANEL_WIDTH; column++)
            if (source_rows[column]) memcpy(lines[column], source_rows[column] + first * size, count * size);
        for (int64_t k = 0; k < count; k++) {
            char *packed = k_step_at(matrix, panel_start, stream_stride, first + k);
            for (int64_t column = 0; column < PANEL_WIDTH; column++)
                memcpy(packed + column * size, lines[column] + k * size, size);
        }
    }
}

/* Does nothing unless the matrix is int8, as the other types have no groups. */
static void pack_scales(const sf_matrix *matrix, const void *const *scales, int64_t panel) {
    const int64_t panel_outputs = outputs_per_panel(matrix);
    const int64_t groups = num_groups(matrix);
    uint16_t *packed = scales_at(matrix, panel, 0);
    for (int64_t column = 0; column < PANEL_WIDTH; column++) {
        const int64_t output = panel * panel_outputs + column % panel_outputs;
        for (int64_t group = 0; group < groups && output < matrix->outputs; group++)
            packed[group * PANEL_WIDTH + stored_column(column, PANEL_WIDTH, SF_BFLOAT16)] =
                ((const uint16_t *)scales[column / panel_outputs])[output * groups + group];
    }
}

void sf_pack(const sf_matrix *matrix, const void *const *weights, const void *const *scales, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t panel = 0; panel < num_panels(matrix); panel++) {
        /* A constant size lets the compiler inline the copies. */
        if (element_size(matrix->dtype) == 4) pack_panel(matrix, weights, panel, 4);
        else pack_panel(matrix, weights, panel, 2);
        pack_scales(matrix, scales, panel);
    }
}

/* Reads one column of a stored row. It goes through an array, because GCC 12 miscompiles a variable subscript of a
 * vector here. */
INLINE float read_column(const void *row, int64_t column, sf_dtype dtype) {
    const vec_pair pair = load_vec_pair(row, dtype);
    float values[PANEL_WIDTH];
    store_vec(values, pair.low);
    store_vec(values + LANES, pair.high);
    return values[column];
}

/* The weight of input `k` for one column of a panel, dequantized. The types before SF_INT8 have one input a k-step. */
INLINE float read_weight(const sf_matrix *m, int64_t panel, int64_t column, int64_t k) {
    const char *packed = k_step_at(m, k_block_at(m, panel, 0), stream_bytes(m), m->dtype < SF_INT8 ? k : k / 2);
    if (m->dtype < SF_INT8) return read_column(packed, column, m->dtype);
    if (m->dtype == SF_BFLOAT16_PAIRS)
        return ((word32){.bits = (uint32_t)((const uint16_t *)packed)[2 * column + k % 2] << 16}).value;
    return (int8_t)packed[2 * column + k % 2] * read_column(scales_at(m, panel, k / GROUP), column, SF_BFLOAT16);
}

void sf_embed(float *out, const sf_matrix *matrix, const int64_t *ids, int64_t rows) {
    const sf_matrix m = *matrix;
    for (int64_t row = 0; row < rows; row++, out += m.inputs) {
        if (m.dtype == SF_QUANTIZED) quant_embed(out, &m, ids[row]);
        else
            for (int64_t k = 0; k < m.inputs; k++)
                out[k] = read_weight(&m, ids[row] / PANEL_WIDTH, ids[row] % PANEL_WIDTH, k);
    }
}
