/* Rounds activations to 8 bits, and multiplies a block of them by quantized weights. quant.h defines the terms. */
#include "quant.h"

enum {
    MAX_NIBBLE_TILES = 2, /* with more tiles, unpacking 4-bit weights once costs less than doing so in each */
    PREFETCH_STRIPS = 4,  /* how far ahead in each stream a block of one panel prefetches */
};

/* If any of the values is not finite, neither is the scale. */
INLINE void quantize_strip(activation_strip *strip, const float *values) {
    const float abs_max = max_magnitude(values, STRIP_INPUTS);
    const float factor = abs_max > 0x1p-100f ? INT8_MAX / abs_max : 0; /* a tinier divisor could overflow */
    int32_t rounded[STRIP_INPUTS];
    int8_t bytes[STRIP_INPUTS];
    int32_t sums[2] = {0};
    for (int i = 0; i < STRIP_INPUTS; i++)
        rounded[i] = (int16_t)((word32){.value = values[i] * factor + ROUNDING_BIAS}).bits;
    for (int i = 0; i < STRIP_INPUTS; i++) bytes[i] = rounded[i];
    for (int i = 0; i < STRIP_INPUTS / 2; i++) {
        sums[0] += rounded[i];
        sums[1] += rounded[i + STRIP_INPUTS / 2];
    }
    memcpy(strip->k_steps, bytes, sizeof bytes);
    strip->scale = abs_max / INT8_MAX;
    strip->sums[0] = sums[0] * strip->scale;
    strip->sums[1] = sums[1] * strip->scale;
    strip->sums[2] = (sums[0] + sums[1]) * strip->scale;
}

int64_t quant_row_words(const sf_matrix *matrix) {
    return num_strips(matrix) * (matrix->quant.is_float8 ? STRIP_INPUTS : sizeof(activation_strip) / sizeof(word32));
}

void quant_pack_row(word32 *tile, int64_t rows, int64_t r, const normed_row *row, const sf_matrix *matrix) {
    for (int64_t strip = 0; strip < num_strips(matrix); strip++) {
        float values[STRIP_INPUTS];
        read_normed(values, row, strip * STRIP_INPUTS, STRIP_INPUTS);
        if (!matrix->quant.is_float8) quantize_strip((activation_strip *)tile + strip * rows + r, values);
        else
            for (int64_t k = 0; k < STRIP_INPUTS; k += K_BLOCK)
                memcpy(tile + (strip * STRIP_INPUTS + k) * rows + r * K_BLOCK, values + k, K_BLOCK * sizeof(float));
    }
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
        /* With several panels, what is prefetched is each one's next chunk, or after its last a panel of the next block. */
        const int64_t next_chunk = strip + CHUNK_STRIPS < layout.strips ? CHUNK_STRIPS : panels.count * layout.strips - strip;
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
}
