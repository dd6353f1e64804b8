/* Paged attention, with grouped queries and a sliding window.
 *
 * New keys and values are written to the KV cache first and then read back from it, so a token sees the same rounded
 * numbers whether its neighbours arrived in this call or an earlier one. There is no online softmax: a query's scores
 * are all computed first, so its result does not depend on how the keys are blocked. */
#include "activations.h"
#include "kv_microkernel.h"
#include "parallel.h"

enum {
    QUERY_TILE_ROWS = 6 * KV_KERNEL_ROWS, /* queries that share one reading of the KV cache */
    MAX_VALUE_BLOCKS = 8, /* blocks of values in one micro-kernel call; they stay in L1 for all of a tile's queries */
};

/* Consecutive queries of one sequence, for one KV head. With `group` query heads to a KV head, query q is head
 * q % group of token q / group. */
typedef struct {
    int64_t first, count;
    int64_t last_token; /* of the sequence, in this pass */
} query_tile;

INLINE int64_t padded_head_dim(const sf_attention *layer) { return round_up(layer->head_dim, BLOCK); }
INLINE int64_t kv_row_bytes(const sf_attention *layer) { return BLOCK * element_size(layer->dtype); }

INLINE char *keys_at(const sf_attention *layer, int64_t block, int64_t kv_head) {
    return (char *)layer->keys + (block * layer->kv_heads + kv_head) * layer->head_dim * kv_row_bytes(layer);
}

INLINE char *values_at(const sf_attention *layer, int64_t block, int64_t kv_head) {
    return (char *)layer->values + (block * layer->kv_heads + kv_head) * padded_head_dim(layer) * kv_row_bytes(layer);
}

/* A token's row of the input, which starts with its output gates if it has any. */
INLINE const float *input_row(const float *qkv, const sf_attention *layer, int64_t token) {
    const int64_t heads = (1 + layer->has_output_gate) * layer->heads + (layer->reuses_kv ? 0 : 2 * layer->kv_heads);
    return qkv + token * heads * layer->head_dim;
}

/* Applies the RMS norm, unless `norm` is NULL, and then RoPE to one query or key head. */
INLINE void norm_and_rope(float *restrict out, const float *head, const float *norm, const sf_attention *layer,
                          int64_t position) {
    const int64_t dim = layer->head_dim;
    const int64_t half = dim / 2;
    const int64_t pairs = layer->rope_pairs;
    const float *cos = layer->rope + position * 2 * pairs;
    const float *sin = cos + pairs;
    float normed[dim];
    if (norm) {
        const float scale = rms_scale(head, dim, layer->norm_eps);
        for (int64_t i = 0; i < dim; i++) normed[i] = head[i] * scale * norm[i];
        head = normed;
    }
    if (pairs < half) memcpy(out, head, dim * sizeof(float));
    for (int64_t i = 0; i < pairs; i++) {
        out[i] = head[i] * cos[i] - head[i + half] * sin[i];
        out[i + half] = head[i + half] * cos[i] + head[i] * sin[i];
    }
}

/* Rounds `count` floats to a 16-bit type. `count` is a multiple of BLOCK. */
INLINE void round_to_16_bits(uint16_t *restrict out, const float *x, int64_t count, sf_dtype dtype) {
    if (dtype == SF_BFLOAT16)
        for (int64_t i = 0; i < count; i++) out[i] = to_bfloat16(x[i]);
    else
        for (int64_t i = 0; i < count; i += 8) to_float16_x8(out + i, x + i);
}

/* Writes one token's key and value for one head. Both are padded to whole tiles, and `offset` is the token's place in
 * its block. */
INLINE void store_key_and_value(void *keys, void *values, const float *key, const float *value, int64_t offset,
                                const sf_attention *layer) {
    const int64_t dim = layer->head_dim;
    const int64_t padded_dim = padded_head_dim(layer);
    if (layer->dtype == SF_FLOAT32) {
        for (int64_t i = 0; i < dim; i++) ((float *)keys)[i * BLOCK + offset] = key[i];
        for (int64_t i = 0; i < dim; i += BLOCK)
            memcpy((float *)values + (i + offset) * BLOCK, value + i, BLOCK * sizeof(float));
        return;
    }
    uint16_t rounded[padded_dim];
    round_to_16_bits(rounded, key, padded_dim, layer->dtype);
    uint16_t *key_column = (uint16_t *)keys + stored_column(offset, BLOCK, layer->dtype);
    for (int64_t i = 0; i < dim; i++) key_column[i * BLOCK] = rounded[i];
    round_to_16_bits(rounded, value, padded_dim, layer->dtype);
    for (int64_t i = 0; i < dim; i += BLOCK) {
        uint16_t *row = (uint16_t *)values + (i + offset) * BLOCK;
        if (layer->dtype == SF_FLOAT16) memcpy(row, rounded + i, BLOCK * sizeof *row);
        else
            for (int column = 0; column < BLOCK; column++)
                row[stored_column(column, BLOCK, SF_BFLOAT16)] = rounded[i + column];
    }
}

/* For one token and one KV head: writes the rotated queries to `queries` [group, head_dim], and the rotated key and
 * the value to the KV cache. */
static void rope_and_cache(float *queries, const float *qkv, const sf_attention *layer, const sf_batch *batch,
                           int64_t token, int64_t kv_head) {
    const int64_t dim = layer->head_dim;
    const int64_t group = layer->heads / layer->kv_heads;
    const int64_t position = batch->positions[token];
    const float *heads = input_row(qkv, layer, token) + layer->has_output_gate * layer->heads * dim;
    for (int64_t i = 0; i < group; i++)
        norm_and_rope(queries + i * dim, heads + (kv_head * group + i) * dim, layer->query_norm, layer, position);
    if (layer->query_scales)
        for (int64_t i = 0; i < group * dim; i++) queries[i] *= layer->query_scales[position];
    if (layer->reuses_kv) return;

    float key[padded_head_dim(layer)], value[padded_head_dim(layer)];
    for (int64_t i = dim; i < padded_head_dim(layer); i++) key[i] = value[i] = 0;
    norm_and_rope(key, heads + (layer->heads + kv_head) * dim, layer->key_norm, layer, position);
    memcpy(value, heads + (layer->heads + layer->kv_heads + kv_head) * dim, dim * sizeof(float));
    if (layer->norms_values) {
        const float scale = rms_scale(value, dim, layer->norm_eps);
        for (int64_t i = 0; i < dim; i++) value[i] *= scale;
    }
    const int64_t block = blocks_of(batch, token, layer->uses_window_table)[position / BLOCK];
    store_key_and_value(keys_at(layer, block, kv_head), values_at(layer, block, kv_head), key, value, position % BLOCK,
                        layer);
}

/* Turns scores[0..width) into unnormalized softmax weights, which are zero outside first..last inclusive, and returns
 * their sum. `scores` starts on a block boundary, so a position always falls in the same lane and the sum always has
 * the same order. The sum includes the weight of `sink`, if the layer has sinks. */
INLINE float softmax_row(float *scores, int64_t width, int64_t first, int64_t last, const sf_attention *layer,
                         float sink) {
    const float scale = layer->soft_cap ? 1 : layer->scale;
    if (layer->soft_cap)
        for (float *next = scores; next < scores + width; next += LANES)
            store_vec(next, soft_cap_vec(load_vec(next) * layer->scale, layer->soft_cap));
    for (int64_t i = 0; i < first; i++) scores[i] = -INFINITY;
    for (int64_t i = last + 1; i < width; i++) scores[i] = -INFINITY;
    vec max = splat(array_max(scores, width));
    vec partial_sums[VECS_PER_16] = {0};
    for (float *next = scores; next < scores + width;)
        for (int part = 0; part < VECS_PER_16; part++, next += LANES) {
            const vec weights = bounded_exp((load_vec(next) - max) * scale);
            store_vec(next, weights);
            partial_sums[part] += weights;
        }
    return reduce_sum16(partial_sums) + (layer->sinks ? exp_vec(splat(sink) - max * scale)[0] : 0);
}

/* The tokens [start, end) of a sequence, or of one block. */
typedef struct {
    int64_t start, end;
} span;

/* The positions that a tile's query number `row` attends to. */
INLINE span seen_by(const sf_attention *layer, const sf_batch *batch, query_tile tile, int64_t row) {
    const int64_t token = (tile.first + row) / (layer->heads / layer->kv_heads);
    const int64_t last = batch->positions[layer->is_causal ? token : tile.last_token];
    return (span){max64(0, batch->positions[token] - layer->window + 1), last + 1};
}

/* The part of those positions that lies in the sequence's block number `block`. */
INLINE span within_block(span seen, int64_t block) {
    return (span){max64(0, seen.start - block * BLOCK), min64(BLOCK, seen.end - block * BLOCK)};
}

/* Runs the micro-kernels over any number of rows. The last two calls split their rows evenly. */
INLINE void kv_gemm(float *sums, const float *x, int64_t rows, const kv_tile_args *args, sf_dtype dtype) {
    for (int64_t row = 0, count; row < rows; row += count) {
        count = rows - row <= KV_KERNEL_ROWS ? rows - row : min64(KV_KERNEL_ROWS, (rows - row) / 2);
        KV_MICROKERNELS[dtype][count](sums + row * args->sums_stride, x + row * args->x_stride, args);
    }
}

/* sums [rows, padded head_dim] += weights [rows, tokens] times the values of the `visible` tokens of `num_blocks`
 * blocks. `offsets` has each block's distance from `values`, and MAX_KV_TILES more entries to prefetch. */
INLINE void accumulate_values(float *sums, const float *weights, int64_t weights_stride, int64_t rows,
                              const sf_attention *layer, const char *values, const int64_t *offsets, int64_t num_blocks,
                              span visible) {
    for (int64_t dim = 0; dim < padded_head_dim(layer) && visible.start < visible.end; dim += MAX_KV_TILES * BLOCK) {
        kv_tile_args args;
        args.num_tiles = min64(MAX_KV_TILES, (padded_head_dim(layer) - dim) / BLOCK);
        args.depth = visible.end - visible.start;
        args.sums_stride = padded_head_dim(layer);
        args.x_stride = weights_stride;
        args.offsets = offsets;
        args.prefetch_offsets = offsets + MAX_KV_TILES;
        args.num_blocks = num_blocks;
        args.overwrite = 0;
        for (int64_t t = 0; t < args.num_tiles; t++) {
            args.tiles[t] = values + (dim + t * BLOCK + visible.start) * kv_row_bytes(layer);
            args.prefetch[t] = values + (dim + t * BLOCK) * kv_row_bytes(layer);
        }
        kv_gemm(sums + dim, weights + visible.start, rows, &args, layer->dtype);
    }
}

/* softmax(scale Q K^T) V for one tile. `queries` is [tile.count, head_dim], and `scores` is scratch. */
static void attend_tile(float *out, float *scores, const float *queries, const float *qkv, const sf_attention *layer,
                        const sf_batch *batch, query_tile tile, int64_t kv_head) {
    const int64_t dim = layer->head_dim;
    const int64_t group = layer->heads / layer->kv_heads;
    const int64_t padded_dim = padded_head_dim(layer);
    const int64_t *blocks = blocks_of(batch, tile.first / group, layer->uses_window_table);
    /* Both ends of a query's span grow with its position. */
    const span seen_by_first = seen_by(layer, batch, tile, 0);
    const span seen_by_last = seen_by(layer, batch, tile, tile.count - 1);
    const int64_t first_block = seen_by_first.start / BLOCK;
    const int64_t end_block = (seen_by_last.end - 1) / BLOCK + 1;
    const int64_t base = first_block * BLOCK; /* the position of the first column of `scores` */
    const int64_t width = end_block * BLOCK - base;
    /* An odd number of cache lines, because rows of scores a power of two apart would evict each other. */
    const int64_t stride = width | BLOCK;

    /* 1. scores = Q K^T. Each call prefetches the next keys, and the last call the first values. */
    const int64_t no_offset = 0;
    for (int64_t b = first_block; b < end_block; b += MAX_KV_TILES) {
        kv_tile_args args;
        args.num_tiles = min64(MAX_KV_TILES, end_block - b);
        args.x_stride = dim;
        args.depth = dim;
        args.sums_stride = stride;
        args.prefetch_offsets = &no_offset;
        args.offsets = &no_offset;
        args.num_blocks = 1;
        args.overwrite = 1;
        for (int64_t t = 0, next = b + MAX_KV_TILES; t < args.num_tiles; t++, next++) {
            args.tiles[t] = keys_at(layer, blocks[b + t], kv_head);
            args.prefetch[t] = next < end_block
                                   ? keys_at(layer, blocks[next], kv_head)
                                   : values_at(layer, blocks[min64(first_block + next - end_block, b)], kv_head);
        }
        kv_gemm(scores + b * BLOCK - base, queries, tile.count, &args, layer->dtype);
    }

    /* 2. The softmax's weights replace the scores. */
    span seen[QUERY_TILE_ROWS];
    float denominators[QUERY_TILE_ROWS];
    float sums[tile.count * padded_dim] __attribute__((aligned(CACHE_LINE)));
    for (int64_t r = 0; r < tile.count; r++) {
        seen[r] = seen_by(layer, batch, tile, r);
        const float sink = layer->sinks ? layer->sinks[kv_head * group + (tile.first + r) % group] : 0;
        denominators[r] =
            softmax_row(scores + r * stride, width, seen[r].start - base, seen[r].end - 1 - base, layer, sink);
    }

    /* 3. sums = weights V. */
    memset(sums, 0, sizeof sums);
    const char *values = values_at(layer, 0, kv_head);
    for (int64_t b = first_block, num_blocks; b < end_block; b += num_blocks) {
        /* Several blocks share a call only if every query sees the whole of each. */
        const int is_inside_window = within_block(seen_by_last, b).start == 0;
        num_blocks = is_inside_window ? max64(1, min64(MAX_VALUE_BLOCKS, seen_by_first.end / BLOCK - b)) : 1;
        int64_t offsets[MAX_VALUE_BLOCKS + MAX_KV_TILES];
        for (int64_t i = 0; i < num_blocks + MAX_KV_TILES; i++)
            offsets[i] = values_at(layer, blocks[min64(b + i, end_block - 1)], kv_head) - values;
        /* Queries share a call only if they see the same span of the block. A weight of zero could not hide the other
         * tokens, because zero times a value that overflowed is NaN. */
        for (int64_t r = 0, next; r < tile.count; r = next) {
            const span visible = within_block(seen[r], b);
            for (next = r + 1; next < tile.count; next++) {
                const span other = within_block(seen[next], b);
                if (other.start != visible.start || other.end != visible.end) break;
            }
            accumulate_values(sums + r * padded_dim, scores + r * stride + b * BLOCK - base, stride, next - r, layer,
                              values, offsets, num_blocks, visible);
        }
    }

    /* 4. Normalize, and gate. */
    for (int64_t r = 0; r < tile.count; r++) {
        const int64_t query = tile.first + r;
        const int64_t head = kv_head * group + query % group;
        float *out_head = out + (query / group * layer->heads + head) * dim;
        for (int64_t i = 0; i < dim; i++) out_head[i] = sums[r * padded_dim + i] / denominators[r];
        const float *gates = input_row(qkv, layer, query / group) + head * dim;
        for (int64_t i = 0; layer->has_output_gate && i < dim; i += LANES) {
            const vec gate = sigmoid_vec(load_partial(gates + i, dim - i, 0));
            store_partial(out_head + i, load_partial(out_head + i, dim - i, 0) * gate, dim - i);
        }
    }
}

INLINE int64_t query_floats(const sf_attention *layer, const sf_batch *batch) {
    return round_up(batch->tokens * layer->heads * layer->head_dim, CACHE_LINE);
}

/* Room for one tile's scores at the longest context. */
INLINE int64_t score_floats(const sf_attention *layer, const sf_batch *batch) {
    int64_t context = 0;
    for (int64_t token = 0; token < batch->tokens; token++) context = max64(context, batch->positions[token] + 1);
    return min64(QUERY_TILE_ROWS, batch->tokens * layer->heads / layer->kv_heads) * (round_up(context, BLOCK) | BLOCK);
}

INLINE int64_t max_query_tiles(const sf_attention *layer, const sf_batch *batch) {
    return batch->tokens * layer->heads / layer->kv_heads / QUERY_TILE_ROWS + batch->sequences;
}

/* The scratch holds the rotated queries, and then for each thread its scores and its list of query tiles. */
int64_t attention_scratch_floats(const sf_attention *layer, const sf_batch *batch, int threads) {
    const int64_t tile_floats = max_query_tiles(layer, batch) * sizeof(query_tile) / sizeof(float);
    return query_floats(layer, batch) + threads * (score_floats(layer, batch) + round_up(tile_floats, BLOCK));
}

void parallel_attention(float *out, const float *qkv, const sf_attention *layer, const sf_batch *batch,
                        float *scratch) {
    const int64_t dim = layer->head_dim;
    const int64_t group = layer->heads / layer->kv_heads;
    const int64_t queries_per_kv_head = batch->tokens * group;
    float *queries = scratch; /* [kv_heads, tokens, group, head_dim] */
    /* The part of thread n starts where the scratch of n threads would end. */
    float *scores = scratch + attention_scratch_floats(layer, batch, omp_get_thread_num());
    query_tile *tiles = (query_tile *)(scores + score_floats(layer, batch));
    int64_t num_tiles = 0;
    for (int64_t seq = 0; seq < batch->sequences; seq++)
        for (int64_t q = batch->query_start[seq] * group, end = batch->query_start[seq + 1] * group; q < end;
             q += QUERY_TILE_ROWS)
            tiles[num_tiles++] = (query_tile){q, min64(QUERY_TILE_ROWS, end - q), batch->query_start[seq + 1] - 1};
#pragma omp for collapse(2)
    for (int64_t token = 0; token < batch->tokens; token++)
        for (int64_t kv_head = 0; kv_head < layer->kv_heads; kv_head++)
            rope_and_cache(queries + (kv_head * queries_per_kv_head + token * group) * dim, qkv, layer, batch, token,
                           kv_head);
#pragma omp for collapse(2) schedule(dynamic)
    for (int64_t kv_head = 0; kv_head < layer->kv_heads; kv_head++)
        for (int64_t t = 0; t < num_tiles; t++)
            attend_tile(out, scores, queries + (kv_head * queries_per_kv_head + tiles[t].first) * dim, qkv, layer,
                        batch, tiles[t], kv_head);
}
