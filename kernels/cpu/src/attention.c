/* Paged causal attention. New keys and values go into the cache first and are read back from it, so a token sees
 * the same rounded numbers whether its neighbours arrived in this call or an earlier one. */
#include "kv_microkernel.h"
#include "parallel.h"

/* Queries that share one reading of the cache. */
enum { MOST_QUERIES = 3 * SHEET_ROWS };
/* Blocks of values that are added in one go. They stay in the first-level cache for all of a tile's queries. */
enum { MOST_BLOCKS = 8 };

/* Consecutive queries of one sequence. Query q is head q % group of token q / group. */
typedef struct {
    int64_t first, count;
} query_tile;

INLINE int64_t padded_dim(const sf_attention *layer) { return round_up(layer->head_dim, BLOCK); }
INLINE int64_t row_bytes(const sf_attention *layer) { return BLOCK * element_size(layer->dtype); }

INLINE char *keys_of(const sf_attention *layer, int64_t block, int64_t kv_head) {
    return (char *)layer->keys + (block * layer->kv_heads + kv_head) * layer->head_dim * row_bytes(layer);
}

INLINE char *values_of(const sf_attention *layer, int64_t block, int64_t kv_head) {
    return (char *)layer->values + (block * layer->kv_heads + kv_head) * padded_dim(layer) * row_bytes(layer);
}

INLINE void norm_and_rotate(float *restrict out, const float *head, const float *norm, const sf_attention *layer,
                            int64_t position) {
    const int64_t dim = layer->head_dim, half = dim / 2;
    const float *cos = layer->rope + position * dim, *sin = cos + half;
    float normed[dim];
    if (norm) {
        const float scale = rms_scale(head, dim, layer->norm_eps);
        for (int64_t i = 0; i < dim; i++) normed[i] = head[i] * scale * norm[i];
        head = normed;
    }
    for (int64_t i = 0; i < half; i++) {
        out[i] = head[i] * cos[i] - head[i + half] * sin[i];
        out[i + half] = head[i + half] * cos[i] + head[i] * sin[i];
    }
}

INLINE void write_element(void *sheets, uint64_t row, uint64_t column, float x, sf_dtype dtype) {
    const uint64_t at = row * BLOCK + stored_column(column % BLOCK, BLOCK, dtype);
    if (dtype == SF_FLOAT32) ((float *)sheets)[at] = x;
    else ((uint16_t *)sheets)[at] = dtype == SF_FLOAT16 ? round_to_half(x) : round_to_bfloat(x);
}

/* Rotates one token's queries for `kv_head` into `queries` [group, head_dim], and caches its key and value. */
static void stage_token(float *queries, const float *qkv, const sf_attention *layer, const sf_batch *batch,
                        int64_t token, int64_t kv_head) {
    const int64_t dim = layer->head_dim, group = layer->heads / layer->kv_heads, position = batch->positions[token];
    const float *heads = qkv + token * (layer->heads + 2 * layer->kv_heads) * dim;
    for (int64_t i = 0; i < group; i++)
        norm_and_rotate(queries + i * dim, heads + (kv_head * group + i) * dim, layer->query_norm, layer, position);

    float key[dim];
    norm_and_rotate(key, heads + (layer->heads + kv_head) * dim, layer->key_norm, layer, position);
    const float *value = heads + (layer->heads + layer->kv_heads + kv_head) * dim;
    const int64_t block = batch->block_table[batch->slots[token] * batch->table_width + position / BLOCK],
                  at = position % BLOCK;
    const sf_dtype dtype = layer->dtype;
    char *keys = keys_of(layer, block, kv_head), *values = values_of(layer, block, kv_head);
    for (int64_t i = 0; i < dim; i++) {
        write_element(keys, i, at, key[i], dtype);
        write_element(values, i / BLOCK * BLOCK + at, i, value[i], dtype);
    }
}

/* Turns scores[0..width) into unnormalised weights, zero outside first..last, and returns their sum. `scores`
 * starts on a block boundary, so a position always falls in the same lane and the sum has one order. */
INLINE float soften(float *scores, int64_t width, int64_t first, int64_t last, float scale) {
    for (int64_t i = 0; i < first; i++) scores[i] = -INFINITY;
    for (int64_t i = last + 1; i < width; i++) scores[i] = -INFINITY;
    vec top = splat(max_of(scores, width)), totals[PARTS] = {0};
    for (float *at = scores; at < scores + width;)
        for (int part = 0; part < PARTS; part++, at += LANES) {
            const vec weights = exp_vec((load_vec(at) - top) * scale);
            store_vec(at, weights);
            totals[part] += weights;
        }
    return sum_parts(totals);
}

/* Tokens from..to of a block, the second excluded. */
typedef struct {
    int64_t from, to;
} span;

INLINE span visible_part(int64_t position, int64_t window, int64_t block) {
    const int64_t end = position + 1 - block * BLOCK;
    return (span){max64(0, end - window), min64(BLOCK, end)};
}

INLINE void multiply_rows(float *sums, const float *x, int64_t rows, const sheet_task *task, sf_dtype dtype) {
    for (int64_t row = 0, height; row < rows; row += height) {
        height = rows - row <= SHEET_ROWS ? rows - row : min64(SHEET_ROWS, (rows - row) / 2);
        SHEET_PRODUCTS[dtype][height](sums + row * task->sums_stride, x + row * task->x_stride, task);
    }
}

/* sums[rows, padded head_dim] += weights[rows, seen] times those tokens' values, in `count` blocks. */
INLINE void add_values(float *sums, const float *weights, int64_t width, int64_t rows, const sf_attention *layer,
                       const char *values, const int64_t *offsets, int64_t count, span seen) {
    for (int64_t dim = 0; dim < padded_dim(layer) && seen.from < seen.to; dim += MOST_SHEETS * BLOCK) {
        sheet_task task;
        task.count = min64(MOST_SHEETS, (padded_dim(layer) - dim) / BLOCK), task.depth = seen.to - seen.from;
        task.sums_stride = padded_dim(layer), task.x_stride = width;
        task.offsets = offsets, task.offsets_ahead = offsets + MOST_SHEETS, task.blocks = count, task.starts_sums = 0;
        for (int64_t s = 0; s < task.count; s++) {
            task.sheets[s] = values + (dim + s * BLOCK + seen.from) * row_bytes(layer);
            task.ahead[s] = values + (dim + s * BLOCK) * row_bytes(layer);
        }
        multiply_rows(sums + dim, weights + seen.from, rows, &task, layer->dtype);
    }
}

static void attend_tile(float *out, float *scores, const float *queries, const sf_attention *layer,
                        const sf_batch *batch, query_tile tile, int64_t kv_head) {
    const int64_t dim = layer->head_dim, group = layer->heads / layer->kv_heads, padded = padded_dim(layer);
    const int64_t *blocks = batch->block_table + batch->slots[tile.first / group] * batch->table_width;
    const int64_t oldest = max64(0, batch->positions[tile.first / group] - layer->window + 1);
    const int64_t newest = batch->positions[(tile.first + tile.count - 1) / group];
    const int64_t first_block = oldest / BLOCK, end_block = newest / BLOCK + 1, base = first_block * BLOCK;
    /* An odd number of cache lines: rows of scores a power of two apart would evict each other. */
    const int64_t width = end_block * BLOCK - base, stride = width | BLOCK;

    const int64_t no_offset = 0;
    for (int64_t b = first_block; b < end_block; b += MOST_SHEETS) {
        sheet_task task;
        task.count = min64(MOST_SHEETS, end_block - b), task.depth = task.x_stride = dim, task.sums_stride = stride;
        task.offsets = task.offsets_ahead = &no_offset, task.blocks = 1, task.starts_sums = 1;
        for (int64_t s = 0, next = b + MOST_SHEETS; s < task.count; s++, next++) {
            task.sheets[s] = keys_of(layer, blocks[b + s], kv_head);
            task.ahead[s] = next < end_block
                                ? keys_of(layer, blocks[next], kv_head)
                                : values_of(layer, blocks[min64(first_block + next - end_block, b)], kv_head);
        }
        multiply_rows(scores + b * BLOCK - base, queries, tile.count, &task, layer->dtype);
    }

    int64_t own[MOST_QUERIES];
    float totals[MOST_QUERIES], sums[tile.count * padded] __attribute__((aligned(CACHE_LINE)));
    for (int64_t r = 0; r < tile.count; r++) {
        own[r] = batch->positions[(tile.first + r) / group];
        totals[r] =
            soften(scores + r * stride, width, own[r] - base - layer->window + 1, own[r] - base, 1.0f / sqrtf(dim));
    }

    memset(sums, 0, sizeof sums);
    const char *values = values_of(layer, 0, kv_head);
    for (int64_t b = first_block, count; b < end_block; b += count) {
        /* Blocks go together if every query sees the whole of them. */
        const int is_past_edge = visible_part(newest, layer->window, b).from == 0;
        count = is_past_edge ? max64(1, min64(MOST_BLOCKS, (own[0] + 1) / BLOCK - b)) : 1;
        int64_t offsets[MOST_BLOCKS + MOST_SHEETS];
        for (int64_t i = 0; i < count + MOST_SHEETS; i++)
            offsets[i] = values_of(layer, blocks[min64(b + i, end_block - 1)], kv_head) - values;
        /* Queries that see the same part of the block go together. A weight of zero could not hide the rest of
         * it, since zero times an overflowed value is NaN. */
        for (int64_t r = 0, next; r < tile.count; r = next) {
            const span seen = visible_part(own[r], layer->window, b);
            for (next = r + 1; next < tile.count; next++) {
                const span other = visible_part(own[next], layer->window, b);
                if (other.from != seen.from || other.to != seen.to) break;
            }
            add_values(sums + r * padded, scores + r * stride + b * BLOCK - base, stride, next - r, layer, values,
                       offsets, count, seen);
        }
    }
    for (int64_t r = 0; r < tile.count; r++) {
        const int64_t query = tile.first + r, head = kv_head * group + query % group;
        float *mixed = out + (query / group * layer->heads + head) * dim;
        for (int64_t i = 0; i < dim; i++) mixed[i] = sums[r * padded + i] / totals[r];
    }
}

INLINE int64_t query_floats(const sf_attention *layer, const sf_batch *batch) {
    return round_up(batch->tokens * layer->heads * layer->head_dim, CACHE_LINE);
}

/* For each thread. */
INLINE int64_t score_floats(const sf_attention *layer, const sf_batch *batch) {
    int64_t context = 0;
    for (int64_t token = 0; token < batch->tokens; token++) context = max64(context, batch->positions[token] + 1);
    return min64(MOST_QUERIES, batch->tokens * layer->heads / layer->kv_heads) * (round_up(context, BLOCK) | BLOCK);
}

INLINE int64_t most_tiles(const sf_attention *layer, const sf_batch *batch) {
    return batch->tokens * layer->heads / layer->kv_heads / MOST_QUERIES + batch->sequences;
}

int64_t attention_scratch(const sf_attention *layer, const sf_batch *batch, int threads) {
    const int64_t tile_floats = most_tiles(layer, batch) * sizeof(query_tile) / sizeof(float);
    return query_floats(layer, batch) + threads * (score_floats(layer, batch) + round_up(tile_floats, BLOCK));
}

void team_attend(float *out, const float *qkv, const sf_attention *layer, const sf_batch *batch, float *scratch) {
    const int64_t dim = layer->head_dim, group = layer->heads / layer->kv_heads, per_kv_head = batch->tokens * group;
    float *queries = scratch; /* [kv_heads, tokens, group, head_dim] */
    float *scores = scratch + attention_scratch(layer, batch, omp_get_thread_num());
    query_tile *tiles = (query_tile *)(scores + score_floats(layer, batch));
    int64_t tile_count = 0;
    for (int64_t s = 0; s < batch->sequences; s++)
        for (int64_t q = batch->query_start[s] * group, end = batch->query_start[s + 1] * group; q < end;
             q += MOST_QUERIES)
            tiles[tile_count++] = (query_tile){q, min64(MOST_QUERIES, end - q)};
#pragma omp for collapse(2)
    for (int64_t kv_head = 0; kv_head < layer->kv_heads; kv_head++)
        for (int64_t token = 0; token < batch->tokens; token++)
            stage_token(queries + (kv_head * per_kv_head + token * group) * dim, qkv, layer, batch, token, kv_head);
#pragma omp for collapse(2) schedule(dynamic)
    for (int64_t kv_head = 0; kv_head < layer->kv_heads; kv_head++)
        for (int64_t t = 0; t < tile_count; t++)
            attend_tile(out, scores, queries + (kv_head * per_kv_head + tiles[t].first) * dim, layer, batch, tiles[t],
                        kv_head);
}
