/* The linear layer: a cache-blocked GEMM, with an RMS norm fused before it, and the bias, a gate and the residual fused
 * after it. gemm.h defines the terms.
 *
 * The rows are first packed into tiles. The output is then cut into blocks of some tiles (M) by some panels (N), which
 * the threads claim one at a time. */
#include "activations.h"
#include "parallel.h"
#include "quant.h"

enum {
    K_CHUNK = 32,        /* k-blocks at a time, so that a tile's activations stay in L1 for all of a block's panels */
    M_BLOCK_ROWS = 96,   /* the most rows in a block: the weights are read once for this many */
    MAX_ROWS_IN_L2 = 24, /* up to this many rows stay in L2, and a block then has one panel */
    MIN_BLOCKS_PER_THREAD = 8,                 /* blocks are not widened if that would leave a thread fewer */
    PREFETCH_BYTES = LANES == 16 ? 1536 : 768, /* how far ahead in each stream a block of one tile prefetches */
};

INLINE int64_t row_words(const sf_matrix *matrix) {
    return matrix->dtype == SF_QUANTIZED ? quant_row_words(matrix) : num_k_blocks(matrix) * K_BLOCK;
}

INLINE int64_t packed_floats(const sf_matrix *matrix, int64_t rows) {
    return round_up(rows * (row_words(matrix) + max64(1, num_groups(matrix))), CACHE_LINE);
}

/* With a single tile, each thread packs its own copy, which is quicker than waiting for another thread to pack it. */
int64_t linear_scratch_floats(const sf_matrix *matrix, int64_t rows, int threads) {
    return packed_floats(matrix, rows) * (rows <= TILE_ROWS ? threads : 1);
}

/* Quantizes GROUP activations to int16 and returns their scale. If any of them is not finite, neither is the scale. */
INLINE float quantize_group(int16_t *quantized, const float *values) {
    const float abs_max = max_magnitude(values, GROUP);
    const float factor = abs_max > 0x1p-100f ? INT16_MAX / abs_max : 0; /* a tinier divisor could overflow */
    for (int i = 0; i < GROUP; i++) quantized[i] = ((word32){.value = values[i] * factor + ROUNDING_BIAS}).bits;
    return abs_max / INT16_MAX;
}

/* Converts row `r` of the tile that has `rows` rows from `first_row` to the micro-kernel's activation type. */
static void pack_row(const packed_rows *packed, int64_t first_row, int64_t rows, int64_t r, const normed_row *row,
                     sf_dtype dtype) {
    const int is_float = dtype < SF_INT8;
    const int64_t blocks_per_group = is_float ? GROUP / K_BLOCK : K_BLOCKS_PER_GROUP;
    word32 *to = packed->words + first_row * packed->row_words + r * K_BLOCK;
    for (int64_t start = 0, blocks_left = packed->row_words / K_BLOCK; start < row->inputs;
         start += GROUP, blocks_left -= blocks_per_group) {
        float values[GROUP];
        int16_t values16[GROUP];
        read_normed(values, row, start, GROUP);
        if (dtype == SF_INT8)
            packed->scales[first_row * packed->groups + start / GROUP * rows + r] = quantize_group(values16, values);
        if (dtype == SF_BFLOAT16_PAIRS)
            for (int i = 0; i < GROUP; i++) values16[i] = to_bfloat16(values[i]);
        const char *words = is_float ? (const char *)values : (const char *)values16;
        for (int64_t k_block = 0; k_block < min64(blocks_per_group, blocks_left); k_block++, to += rows * K_BLOCK)
            memcpy(to, words + k_block * K_BLOCK * sizeof(word32), K_BLOCK * sizeof(word32));
    }
}

/* Normalizes one tile's rows, and packs them. */
static void pack_tile(const packed_rows *packed, int64_t tile, const linear_args *args) {
    const sf_matrix *matrix = args->matrix;
    const int64_t first_row = tile_start(packed, tile);
    const int64_t rows = tile_start(packed, tile + 1) - first_row;
    for (int64_t r = 0; r < rows; r++) {
        const float *x = args->x + (args->x_rows ? args->x_rows[first_row + r] : first_row + r) * matrix->inputs;
        const float scale = args->norm ? rms_scale(x, matrix->inputs, args->norm_eps) : 1;
        const normed_row row = {x, matrix->inputs, args->norm, scale};
        if (matrix->dtype == SF_QUANTIZED)
            packed->scales[first_row + r] =
                quant_pack_row(packed->words + first_row * packed->row_words, rows, r, &row, matrix);
        else pack_row(packed, first_row, rows, r, &row, matrix->dtype);
    }
}

/* Applies the bias, the gate and the residual to one row's sums for one panel, and stores the outputs. `out` and
 * `residual` point at the start of the row. */
INLINE void epilogue(float *out, const float *residual, const float *sums, const sf_matrix *matrix, int64_t panel) {
    vec halves[2] = {load_vec(sums), load_vec(sums + LANES)}; /* if gated, the gate and the up projection */
    const int64_t first = panel * outputs_per_panel(matrix);
    const int64_t outputs = matrix->outputs;
    if (matrix->bias)
        for (int half = 0; half < 2; half++) {
            const int64_t column = matrix->gated ? first : first + half * LANES;
            halves[half] += load_partial(matrix->bias + matrix->gated * half * outputs + column, outputs - column, 0);
        }
    if (matrix->gated) halves[0] = apply_gate(halves[0], halves[1], &matrix->activation);
    /* The gate leaves one half to store. */
    for (int64_t half = 0, column = first; half < 2 - matrix->gated; half++, column += LANES)
        store_partial(out + column,
                      residual ? halves[half] + load_partial(residual + column, outputs - column, 0) : halves[half],
                      outputs - column);
}

/* The macro-kernel: sums [panels, rows, PANEL_WIDTH] += the rows of `tiles` times `panels`. */
static void gemm_block(float *sums, const packed_rows *packed, range tiles, const sf_matrix *matrix, range panels) {
    const int64_t first_row = tile_start(packed, tiles.first);
    const int64_t rows = tile_start(packed, tiles.first + tiles.count) - first_row;
    const int64_t k_blocks = packed->row_words / K_BLOCK;
    const int64_t chunk = tiles.count > 1 ? K_CHUNK : k_blocks;
    const int64_t block_bytes = k_block_bytes(matrix->dtype);
    const char *weights = k_block_at(matrix, panels.first, 0);
    const uint16_t *scales = scales_at(matrix, panels.first, 0);
    /* Each tile prefetches a part of the next chunk, which keeps memory busy through all of the arithmetic. */
    gemm_tile_args args = {.stream_stride = stream_bytes(matrix),
                           .prefetch_stride = ceil_div(block_bytes, tiles.count)};
    for (int64_t k_block = 0; k_block < k_blocks; k_block += chunk) {
        args.k_blocks = min64(chunk, k_blocks - k_block);
        /* The bytes from a panel's chunk to its next, or after its last chunk to a panel of the next block. */
        const int64_t next_chunk =
            (panels.count == 1 || k_block + chunk < k_blocks ? chunk : panels.count * k_blocks - k_block) * block_bytes;
        for (int64_t tile = 0, row = first_row; tile < tiles.count; tile++) {
            const int64_t tile_rows = tile_start(packed, tiles.first + tile + 1) - row;
            args.x = packed->words + (row * k_blocks + k_block * tile_rows) * K_BLOCK;
            args.x_scales = packed->groups
                                ? packed->scales + row * packed->groups + k_block / K_BLOCKS_PER_GROUP * tile_rows
                                : NULL;
            for (int64_t panel = 0; panel < panels.count; panel++) {
                args.weights = weights + (panel * k_blocks + k_block) * block_bytes;
                args.scales = scales + (panel * packed->groups + k_block / K_BLOCKS_PER_GROUP) * PANEL_WIDTH;
                args.prefetch =
                    args.weights +
                    (tiles.count > 1 ? next_chunk + tile * args.k_blocks * args.prefetch_stride : PREFETCH_BYTES);
                GEMM_MICROKERNELS[matrix->dtype][tile_rows](sums + (panel * rows + row - first_row) * PANEL_WIDTH,
                                                            &args);
            }
            row += tile_rows;
        }
    }
}

/* Whether any row's mask has a bit set in the words that cover these panels. */
INLINE int is_needed(const linear_args *args, range panels) {
    if (!args->masks.words) return 1;
    const int64_t mask_words = ceil_div(args->matrix->outputs, 32);
    const int64_t panel_outputs = outputs_per_panel(args->matrix);
    const int64_t first = panels.first * panel_outputs / 32;
    const int64_t end = min64(mask_words, ceil_div((panels.first + panels.count) * panel_outputs, 32));
    for (int64_t row = 0; row < args->rows; row++)
        for (int64_t word = first; word < end; word++)
            if (args->masks.words[args->masks.rows[row] * mask_words + word]) return 1;
    return 0;
}

/* Computes and stores one block of the output. */
static void run_block(const linear_args *args, const packed_rows *packed, range tiles, range panels) {
    float sums[N_BLOCK_PANELS * M_BLOCK_ROWS * PANEL_WIDTH] __attribute__((aligned(CACHE_LINE)));
    const int64_t first_row = tile_start(packed, tiles.first);
    const int64_t rows = tile_start(packed, tiles.first + tiles.count) - first_row;
    memset(sums, 0, panels.count * rows * PANEL_WIDTH * sizeof(float));
    (args->matrix->dtype == SF_QUANTIZED ? quant_gemm_block : gemm_block)(sums, packed, tiles, args->matrix, panels);
    for (int64_t row = 0, offset = first_row * args->out_stride; row < rows; row++, offset += args->out_stride)
        for (int64_t panel = 0; panel < panels.count; panel++)
            epilogue(args->out + offset, args->residual ? args->residual + offset : NULL,
                     sums + (panel * rows + row) * PANEL_WIDTH, args->matrix, panels.first + panel);
}

int64_t serial_linear_scratch_floats(const sf_matrix *matrix, int64_t rows) {
    return packed_floats(matrix, min64(rows, M_BLOCK_ROWS));
}

void serial_linear(float *scratch, linear_args args, int64_t part, int64_t parts) {
    const sf_matrix *matrix = args.matrix;
    const int64_t first_panel = num_panels(matrix) * part / parts;
    const int64_t end_panel = num_panels(matrix) * (part + 1) / parts;
    const int64_t words = row_words(matrix);
    for (int64_t m_blocks = ceil_div(args.rows, M_BLOCK_ROWS); m_blocks && first_panel < end_panel; m_blocks--) {
        const int64_t rows = ceil_div(args.rows, m_blocks);
        const range tiles = {0, ceil_div(rows, TILE_ROWS)};
        const packed_rows packed = {(word32 *)scratch, scratch + rows * words, rows, tiles.count, words,
                                    num_groups(matrix)};
        for (int64_t tile = 0; tile < tiles.count; tile++) pack_tile(&packed, tile, &args);
        const int64_t panels_per_block = rows > MAX_ROWS_IN_L2 ? N_BLOCK_PANELS : 1;
        for (int64_t panel = first_panel; panel < end_panel; panel += panels_per_block)
            run_block(&args, &packed, tiles, (range){panel, min64(panels_per_block, end_panel - panel)});

        args.rows -= rows;
        args.out += rows * args.out_stride;
        if (args.residual) args.residual += rows * args.out_stride;
        if (args.x_rows) args.x_rows += rows;
        else args.x += rows * matrix->inputs;
    }
}

void parallel_linear(thread_ctx *ctx, linear_args args) {
    const sf_matrix *matrix = args.matrix;
    const int thread = omp_get_thread_num();
    const int threads = omp_get_num_threads();
    ctx->parity ^= 1;
    const int parity = ctx->parity;
    const int64_t rows = args.rows;
    const int64_t tiles = ceil_div(rows, TILE_ROWS);
    const int64_t words = row_words(matrix);
    const int64_t panels = num_panels(matrix);
    const int64_t m_blocks = ceil_div(tiles, M_BLOCK_ROWS / TILE_ROWS);
    const int64_t panels_per_block =
        rows > MAX_ROWS_IN_L2 ? max64(1, min64(N_BLOCK_PANELS, m_blocks * panels / threads / MIN_BLOCKS_PER_THREAD))
                              : 1;
    const int64_t n_blocks = ceil_div(panels, panels_per_block);
    const int64_t blocks = m_blocks * n_blocks;
    __atomic_store_n(&ctx->counters[thread].claimed[!parity], 0, __ATOMIC_RELAXED); /* for the next GEMM */

    /* A single tile goes to this thread's own part of the scratch, and several go to a part that all threads share. */
    float *buffer = ctx->scratch + (tiles == 1) * thread * packed_floats(matrix, rows);
    const packed_rows packed = {(word32 *)buffer, buffer + rows * words, rows, tiles, words, num_groups(matrix)};
    if (tiles == 1) pack_tile(&packed, 0, &args);
    else
#pragma omp for
        for (int64_t tile = 0; tile < tiles; tile++) pack_tile(&packed, tile, &args);

    /* Work stealing. A thread first runs its own share of the blocks in order, which suits the hardware prefetcher.
     * It then takes blocks from the other threads' shares, in case a core is slow or busy. */
    for (int i = 0; i < threads; i++) {
        const int share = (thread + i) % threads;
        const int64_t first = blocks * share / threads;
        const int64_t end = blocks * (share + 1) / threads;
        int64_t *claimed = &ctx->counters[share].claimed[parity];
        while (first + __atomic_load_n(claimed, __ATOMIC_RELAXED) < end) {
            const int64_t block = first + __atomic_fetch_add(claimed, 1, __ATOMIC_RELAXED);
            if (block >= end) break;
            const int64_t m_block = block / n_blocks;
            const int64_t first_tile = tiles * m_block / m_blocks;
            const int64_t first_panel = block % n_blocks * panels_per_block;
            const range block_panels = {first_panel, min64(panels_per_block, panels - first_panel)};
            if (is_needed(&args, block_panels)) {
                const range block_tiles = {first_tile, tiles * (m_block + 1) / m_blocks - first_tile};
                run_block(&args, &packed, block_tiles, block_panels);
            }
        }
    }
#pragma omp barrier
}
