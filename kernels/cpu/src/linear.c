/* The matrix product, with RMS norm fused before it and bias, SwiGLU and the residual after it. */
#include "gemm.h"
#include "parallel.h"

enum {
    CHUNK = 32,                      /* laps at a time: a tile's share of them stays in L1 for every panel of a sheaf */
    BAND = 96,                       /* rows for each reading of the weights */
    SHEAF = 4,                       /* panels at a time, once there are too many rows for L2 */
    NEAR = LANES == 16 ? 1536 : 768, /* bytes that a lone tile prefetches ahead in each strand */
};

/* The rows as tiles take them: [tiles][laps, the tile's rows, LAP] words, and [tiles][groups, the tile's rows] scales.
 */
typedef struct {
    word *words;
    float *scales;
    int64_t rows, tiles, laps, groups;
} staged_rows;

INLINE int64_t first_row(const staged_rows *staged, int64_t tile) { return staged->rows * tile / staged->tiles; }

INLINE int64_t staged_floats(const sf_matrix *matrix, int64_t rows) {
    return round_up(rows * (laps_of(matrix) * LAP + groups_of(matrix)), CACHE_LINE);
}

/* Each thread stages a lone tile for itself, which is quicker than waiting for another to. */
int64_t linear_scratch(const sf_matrix *matrix, int64_t rows, int threads) {
    return staged_floats(matrix, rows) * (rows <= TILE_ROWS ? threads : 1);
}

/* Returns the scale, which is not finite if any of the numbers is not. */
INLINE float round_group(int16_t *integers, const float *numbers) {
    uint32_t top = 0; /* as bits, so that NaN is the largest */
    for (int i = 0; i < GROUP; i++) {
        const uint32_t magnitude = ((word){.number = numbers[i]}).bits & 0x7fffffff;
        top = magnitude > top ? magnitude : top;
    }
    const float largest = ((word){.bits = top}).number, factor = largest > 0x1p-100f ? INT16_MAX / largest : 0;
    for (int i = 0; i < GROUP; i++) integers[i] = ((word){.number = numbers[i] * factor + 0x1.8p23f}).bits;
    return largest / INT16_MAX;
}

static void stage_tile(const staged_rows *staged, int64_t tile, const product *job) {
    const int64_t first = first_row(staged, tile), height = first_row(staged, tile + 1) - first;
    const int64_t inputs = job->matrix->inputs, dtype = job->matrix->dtype;
    const int64_t group_laps = dtype < SF_INT8 ? GROUP / LAP : GROUP_LAPS;
    const float *norm = job->norm;
    for (int64_t r = 0; r < height; r++) {
        const float *row = job->x + (first + r) * inputs, scale = norm ? rms_scale(row, inputs, job->norm_eps) : 1;
        word *to = staged->words + (first * staged->laps + r) * LAP;
        for (int64_t start = 0, laps_left = staged->laps; start < inputs; start += GROUP, laps_left -= group_laps) {
            float numbers[GROUP];
            int16_t halves[GROUP];
            for (int64_t i = start; i < start + GROUP; i += LANES) {
                const vec v = load_some(row + i, inputs - i, 0);
                store_vec(numbers + i - start, norm ? v * scale * load_some(norm + i, inputs - i, 0) : v);
            }
            if (dtype == SF_INT8)
                staged->scales[first * staged->groups + start / GROUP * height + r] = round_group(halves, numbers);
            if (dtype == SF_BFLOAT16_PAIRS)
                for (int i = 0; i < GROUP; i++) halves[i] = round_to_bfloat(numbers[i]);
            const char *words = dtype < SF_INT8 ? (const char *)numbers : (const char *)halves;
            for (int64_t lap = 0; lap < min64(group_laps, laps_left); lap++, to += height * LAP)
                memcpy(to, words + lap * LAP * sizeof(word), LAP * sizeof(word));
        }
    }
}

/* Turns one row's sums for one panel into outputs. `out` and `residual` point at the start of the row. */
INLINE void finish_panel(float *out, const float *residual, const float *sums, const sf_matrix *matrix, int64_t panel) {
    vec halves[2] = {load_vec(sums), load_vec(sums + LANES)};
    const int64_t first = panel * panel_outputs(matrix), outputs = matrix->outputs;
    if (matrix->bias)
        for (int half = 0; half < 2; half++) {
            const int64_t at = matrix->gated ? first : first + half * LANES;
            halves[half] += load_some(matrix->bias + matrix->gated * half * outputs + at, outputs - at, 0);
        }
    if (matrix->gated) halves[0] = halves[0] / (splat(1) + exp_vec(-halves[0])) * halves[1];
    for (int64_t half = 0, at = first; half < 2 - matrix->gated; half++, at += LANES)
        store_some(out + at, residual ? halves[half] + load_some(residual + at, outputs - at, 0) : halves[half],
                   outputs - at);
}

typedef struct {
    int64_t first, count;
} range;

/* sums[panels, rows, COLUMNS] = the tiles' rows times the panels. */
static void multiply_block(float *sums, const staged_rows *staged, range tiles, const sf_matrix *matrix, range panels) {
    const int64_t top = first_row(staged, tiles.first), rows = first_row(staged, tiles.first + tiles.count) - top;
    const int64_t laps = staged->laps, chunk = tiles.count > 1 ? CHUNK : laps, pair = pair_bytes(matrix->dtype);
    const char *weights = lap_at(matrix, panels.first, 0);
    const uint16_t *scales = scales_at(matrix, panels.first, 0);
    /* The tiles share the job of prefetching the next chunk, so memory is kept busy through all of the arithmetic. */
    tile_task task = {.strand_stride = strand_bytes(matrix), .ahead_stride = ceil_div(pair, tiles.count)};
    memset(sums, 0, panels.count * rows * COLUMNS * sizeof(float));
    for (int64_t lap = 0; lap < laps; lap += chunk) {
        task.laps = min64(chunk, laps - lap);
        const int64_t next = (panels.count == 1 || lap + chunk < laps ? chunk : panels.count * laps - lap) * pair;
        for (int64_t tile = 0, row = top; tile < tiles.count; tile++) {
            const int64_t height = first_row(staged, tiles.first + tile + 1) - row;
            task.x = staged->words + (row * laps + lap * height) * LAP;
            task.x_scales = staged->groups ? staged->scales + row * staged->groups + lap / GROUP_LAPS * height : NULL;
            for (int64_t panel = 0; panel < panels.count; panel++) {
                task.weights = weights + (panel * laps + lap) * pair;
                task.scales = scales + (panel * staged->groups + lap / GROUP_LAPS) * COLUMNS;
                task.ahead = task.weights + (tiles.count > 1 ? next + tile * task.laps * task.ahead_stride : NEAR);
                TILE_PRODUCTS[matrix->dtype][height](sums + (panel * rows + row - top) * COLUMNS, &task);
            }
            row += height;
        }
    }
}

INLINE int is_wanted(const product *job, range panels) {
    if (!job->masks.words) return 1;
    const int64_t words = ceil_div(job->matrix->outputs, 32), each = panel_outputs(job->matrix);
    const int64_t first = panels.first * each / 32,
                  end = min64(words, ceil_div((panels.first + panels.count) * each, 32));
    for (int64_t row = 0; row < job->rows; row++)
        for (int64_t at = first; at < end; at++)
            if (job->masks.words[job->masks.rows[row] * words + at]) return 1;
    return 0;
}

static void run_block(const product *job, const staged_rows *staged, range tiles, range panels) {
    float sums[SHEAF * BAND * COLUMNS] __attribute__((aligned(CACHE_LINE)));
    multiply_block(sums, staged, tiles, job->matrix, panels);
    const int64_t top = first_row(staged, tiles.first), height = first_row(staged, tiles.first + tiles.count) - top;
    for (int64_t row = 0, at = top * job->matrix->outputs; row < height; row++, at += job->matrix->outputs)
        for (int64_t panel = 0; panel < panels.count; panel++)
            finish_panel(job->out + at, job->residual ? job->residual + at : NULL,
                         sums + (panel * height + row) * COLUMNS, job->matrix, panels.first + panel);
}

void team_linear(team *team, product job) {
    const sf_matrix *matrix = job.matrix;
    const int me = omp_get_thread_num(), threads = omp_get_num_threads(), turn = team->turn ^= 1;
    const int64_t rows = job.rows, tiles = ceil_div(rows, TILE_ROWS), laps = laps_of(matrix),
                  panels = panels_of(matrix);
    const int64_t bands = ceil_div(tiles, BAND / TILE_ROWS);
    const int64_t sheaf = rows > 24 ? max64(1, min64(SHEAF, bands * panels / threads / 8)) : 1;
    const int64_t sheaves = ceil_div(panels, sheaf), blocks = bands * sheaves;
    __atomic_store_n(&team->shares[me].taken[!turn], 0, __ATOMIC_RELAXED);

    float *own = team->scratch + (tiles == 1) * me * staged_floats(matrix, rows);
    const staged_rows staged = {(word *)own, own + rows * laps * LAP, rows, tiles, laps, groups_of(matrix)};
    if (tiles == 1) stage_tile(&staged, 0, &job);
    else
#pragma omp for
        for (int64_t tile = 0; tile < tiles; tile++) stage_tile(&staged, tile, &job);

    /* A thread reads its own share in one run, for the prefetcher, and then helps any core that is slow or busy. */
    for (int helped = 0; helped < threads; helped++) {
        const int owner = (me + helped) % threads;
        const int64_t first = blocks * owner / threads, end = blocks * (owner + 1) / threads;
        int64_t *taken = &team->shares[owner].taken[turn];
        for (int64_t block; first + __atomic_load_n(taken, __ATOMIC_RELAXED) < end &&
                            (block = first + __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < end;) {
            const int64_t band = block / sheaves, tile = tiles * band / bands, panel = block % sheaves * sheaf;
            const range some = {panel, min64(sheaf, panels - panel)};
            if (is_wanted(&job, some)) run_block(&job, &staged, (range){tile, tiles * (band + 1) / bands - tile}, some);
        }
    }
#pragma omp barrier
}
