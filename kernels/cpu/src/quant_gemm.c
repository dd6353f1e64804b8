/* Rounds activations to 8 bits, and multiplies a block of them by quantized weights. quant.h defines the terms. */
#include "quant.h"

enum {
    MAX_NIBBLE_TILES = 6, /* with more tiles, unpacking 4-bit weights once costs less than doing so in each */
    PREFETCH_STRIPS = 4,  /* how far ahead in each stream a block of one panel prefetches */
};

/* Two int16 in one word. */
INLINE int32_t pair(int32_t low, int32_t high) { return (uint16_t)low | (uint32_t)high << 16; }

/* Rounds a strip's activations, which are multiples of `1 / per_unit` from here on. */
INLINE void quantize_strip(activation_strip *strip, const float *values, float per_unit, const sf_quant *quant) {
    const float units = max_magnitude(values, STRIP_INPUTS) * per_unit / INT8_MAX;
    const int32_t multiplier = units < INT16_MAX ? (int32_t)units + 1 : INT16_MAX;
    const float factor = per_unit / multiplier;
    int32_t rounded[STRIP_INPUTS];
    int8_t bytes[STRIP_INPUTS];
    for (int i = 0; i < STRIP_INPUTS; i++)
        rounded[i] = (int16_t)((word32){.value = values[i] * factor + ROUNDING_BIAS}).bits;
    for (int i = 0; i < STRIP_INPUTS; i++) bytes[i] = rounded[i];
    memcpy(strip->k_steps, bytes, sizeof bytes);
    strip->multiplier = multiplier;
    strip->multiplier_pair = pair(multiplier, multiplier);

    /* For each group, the sum of each of the four bytes of its k-steps. */
    int32_t __attribute__((vector_size(16))) k_steps[STRIP_INPUTS / 4], byte_sums[2];
    memcpy(k_steps, rounded, sizeof k_steps);
    byte_sums[0] = k_steps[0] + k_steps[1] + k_steps[2] + k_steps[3];
    byte_sums[1] = k_steps[4] + k_steps[5] + k_steps[6] + k_steps[7];
    const int groups = STRIP_INPUTS / kernel_group_size(quant);
    if (groups == 1) byte_sums[0] += byte_sums[1];
    for (int group = 0; group < groups; group++) {
        const int32_t low = byte_sums[group][0] + byte_sums[group][1];
        const int32_t high = byte_sums[group][2] + byte_sums[group][3];
        strip->sums[group] = (low + high) * multiplier;
        strip->starts[group] = -quant->center * (low + high);
        strip->start_pairs[group] = pair(-quant->center * low, -quant->center * high);
    }
}

int64_t quant_row_words(const sf_matrix *matrix) {
    return num_strips(matrix) * (matrix->quant.is_float8 ? STRIP_INPUTS : sizeof(activation_strip) / sizeof(word32));
}

static void pack_float_row(word32 *tile, int64_t rows, int64_t r, const normed_row *row) {
    for (int64_t start = 0; start < row->inputs; start += STRIP_INPUTS) {
        float values[STRIP_INPUTS];
        read_normed(values, row, start, STRIP_INPUTS);
        for (int64_t k = 0; k < STRIP_INPUTS; k += K_BLOCK)
            memcpy(tile + (start + k) * rows + r * K_BLOCK, values + k, K_BLOCK * sizeof(float));
    }
}

/* If any activation is not finite, neither is the scale. */
float quant_pack_row(word32 *tile, int64_t rows, int64_t r, const normed_row *row, const sf_matrix *matrix) {
    if (matrix->quant.is_float8) {
        pack_float_row(tile, rows, r, row);
        return 1;
    }
    const int64_t strips = num_strips(matrix);
    float values[strips * STRIP_INPUTS];
    read_normed(values, row, 0, strips * STRIP_INPUTS);
    const float abs_max = max_magnitude(values, strips * STRIP_INPUTS);
    const float max_units = INT8_MAX * INT16_MAX;
    const float per_unit = abs_max > 0x1p-100f ? max_units / abs_max : 0; /* a tinier divisor could overflow */
    activation_strip *to = (activation_strip *)tile + r;
    for (int64_t strip = 0; strip < strips; strip++, to += rows)
        quantize_strip(to, values + strip * STRIP_INPUTS, per_unit, &matrix->quant);
    return abs_max / max_units;
}

/* 8-bit floats are not small integers, so each chunk is expanded in L1 for the float32 micro-kernels. */
static void float8_gemm_block(float *sums, const packed_rows *packed, range tiles, const sf_matrix *matrix,
                              range panels) {
    const quant_layout layout = layout_of(matrix);
    const int64_t first_row = tile_start(packed, tiles.first);
    const int64_t rows = tile_start(packed, tiles.first + tiles.count) - first_row;
    for (int64_t panel = 0; panel < panels.count; panel++)
        for (int64_t strip = 0; strip < layout.strips; strip += CHUNK_STRIPS) {
            weight_chunk chunk;
            vec weights[CHUNK_INPUTS][2];
            unpack_chunk(&chunk, &layout, panels.first + panel, strip, 0);
            dequantize_chunk(weights, &chunk, &matrix->quant);
            gemm_tile_args args = {.k_blocks = chunk.num_strips * STRIP_INPUTS / K_BLOCK,
                                   .stream_stride = sizeof weights / STREAMS,
                                   .weights = (const char *)weights,
                                   .prefetch = (const char *)weights};
            for (int64_t tile = 0, row = first_row; tile < tiles.count; tile++) {
                const int64_t tile_rows = tile_start(packed, tiles.first + tile + 1) - row;
                args.x = packed->words + row * packed->row_words + strip * STRIP_INPUTS * tile_rows;
                GEMM_MICROKERNELS[SF_FLOAT32][tile_rows](sums + (panel * rows + row - first_row) * PANEL_WIDTH, &args);
                row += tile_rows;
            }
        }
}

void quant_gemm_block(float *sums, const packed_rows *packed, range tiles, const sf_matrix *matrix, range panels) {
    const sf_quant *quant = &matrix->quant;
    if (quant->is_float8) return float8_gemm_block(sums, packed, tiles, matrix, panels);
    const quant_layout layout = layout_of(matrix);
    const int keeps_nibbles = quant->bits == 4 && !quant->has_levels && kernel_group_size(quant) == STRIP_INPUTS &&
                              tiles.count <= MAX_NIBBLE_TILES;
    quant_microkernel *const *microkernels = quant_microkernels(quant, keeps_nibbles);
    int64_t starts[tiles.count + 1]; /* each tile's first row */
    for (int64_t tile = 0; tile <= tiles.count; tile++) starts[tile] = tile_start(packed, tiles.first + tile);
    const int64_t rows = starts[tiles.count] - starts[0];
    /* Each tile prefetches a part of each strip, which keeps memory busy through all of the arithmetic. */
    const int64_t share = round_up(ceil_div(layout.strip_bytes, tiles.count), CACHE_LINE);

    for (int64_t strip = 0; strip < layout.strips; strip += CHUNK_STRIPS) {
        weight_chunk chunks[N_BLOCK_PANELS];
        for (int64_t panel = 0; panel < panels.count; panel++)
            unpack_chunk(&chunks[panel], &layout, panels.first + panel, strip, keeps_nibbles);
        /* With several panels, what is prefetched is each one's next chunk, or after its last a panel of the next
         * block. */
        const int64_t next_chunk =
            strip + CHUNK_STRIPS < layout.strips ? CHUNK_STRIPS : panels.count * layout.strips - strip;
        const int64_t ahead = (panels.count == 1 ? PREFETCH_STRIPS : next_chunk / STREAMS) * layout.strip_bytes;
        for (int64_t tile = 0; tile < tiles.count; tile++) {
            const int64_t tile_rows = starts[tile + 1] - starts[tile];
            const word32 *words = packed->words + starts[tile] * packed->row_words;
            quant_tile_args args = {.x = (const activation_strip *)words + strip * tile_rows,
                                    .has_offsets = needs_offsets(quant),
                                    .prefetch_start = ahead + tile * share,
                                    .prefetch_end = ahead + min64((tile + 1) * share, layout.strip_bytes)};
            for (int64_t panel = 0; panel < panels.count; panel++) {
                args.chunk = &chunks[panel];
                microkernels[tile_rows](sums + (panel * rows + starts[tile] - starts[0]) * PANEL_WIDTH, &args);
            }
        }
    }
    for (int64_t panel = 0; panel < panels.count; panel++)
        for (int64_t row = starts[0]; row < starts[tiles.count]; row++, sums += PANEL_WIDTH)
            for (int i = 0; i < PANEL_WIDTH; i++) sums[i] *= packed->scales[row];
}
