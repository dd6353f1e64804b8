/* The layout of SF_QUANTIZED weights, and the interface of their micro-kernels. gemm.h defines tiles, panels and streams.
 *
 * Each row's activations are rounded to 8 bits, 32 at a time, and are multiplied by the weights in integers. Its units:
 *
 *   strip  32 inputs of a panel, in 8 k-steps of 4 inputs. Unpacked, it is 16 vectors: two for each k-step, with the
 *          four bytes of one output in each lane.
 *   chunk  Up to 8 strips, which are unpacked into L1 at once. Every format looks alike after that, so the
 *          micro-kernels differ only in how many bits a weight has, and in how many inputs share a scale.
 *
 * A packed strip is `bits` pairs of vectors. Its integers start at 0, unless they have 8 bits. They are cut into a low
 * plane of 2, 4 or 8 bits and a high plane of the rest, and a byte of a plane holds the fields of several vectors. The
 * strips of all panels are dealt to the streams in turn. After the streams comes a record for each panel and block:
 * scales, offsets, sub-scales and sub-offsets, each [n, PANEL_WIDTH], as far as the format has them. */
#pragma once
#include "gemm.h"

enum {
    STRIP_INPUTS = 32,
    STRIP_VECTORS = 16,
    CHUNK_STRIPS = 8,
    CHUNK_INPUTS = CHUNK_STRIPS * STRIP_INPUTS,
    MAX_CHUNK_GROUPS = 2 * CHUNK_STRIPS,
};

INLINE int64_t num_strips(const sf_matrix *m) { return ceil_div(m->inputs, STRIP_INPUTS); }
INLINE int64_t strip_bytes(const sf_matrix *m) { return m->quant.bits * 2 * sizeof(uvec); }
INLINE int low_plane_bits(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }

INLINE int64_t quant_stream_bytes(const sf_matrix *m) {
    return ceil_div(num_panels(m) * num_strips(m), STREAMS) * strip_bytes(m);
}

INLINE int64_t block_inputs(const sf_quant *q) { return q->group_size * q->groups_per_block; }
INLINE int64_t scale_size(const sf_quant *q) { return element_size(q->scale_dtype); }

/* The bytes that one output has in each part of a record. */
INLINE int64_t record_part_bytes(const sf_quant *q, sf_quant_part part) {
    const int64_t sub_bytes = q->groups_per_block > 1 ? q->groups_per_block : 0;
    switch (part) {
    case SF_SCALES: return scale_size(q);
    case SF_OFFSETS: return q->offset == SF_FLOAT_OFFSET ? scale_size(q) : q->offset == SF_ZERO_POINT;
    case SF_SUB_SCALES: return sub_bytes;
    default: return q->offset == SF_FLOAT_OFFSET ? sub_bytes : 0;
    }
}

/* The addresses within a matrix, which are worked out once for each GEMM. */
typedef struct {
    const sf_quant *quant;
    char *streams, *records;
    int64_t strips, blocks; /* of each panel */
    int64_t strip_bytes, stream_bytes, record_bytes;
    int64_t part_start[SF_QUANT_PARTS]; /* within a record */
} quant_layout;

INLINE quant_layout layout_of(const sf_matrix *m) {
    quant_layout layout = {.quant = &m->quant,
                           .streams = m->panels,
                           .records = (char *)m->panels + STREAMS * quant_stream_bytes(m),
                           .strips = num_strips(m),
                           .blocks = ceil_div(num_strips(m) * STRIP_INPUTS, block_inputs(&m->quant)),
                           .strip_bytes = strip_bytes(m),
                           .stream_bytes = quant_stream_bytes(m)};
    for (int part = 0; part < SF_QUANT_PARTS; part++) {
        layout.part_start[part] = layout.record_bytes;
        layout.record_bytes += record_part_bytes(&m->quant, part) * PANEL_WIDTH;
    }
    return layout;
}

INLINE char *strip_at(const quant_layout *layout, int64_t panel, int64_t strip) {
    const uint64_t index = panel * layout->strips + strip;
    return layout->streams + index % STREAMS * layout->stream_bytes + index / STREAMS * layout->strip_bytes;
}

INLINE char *record_at(const quant_layout *layout, int64_t panel, int64_t block) {
    return layout->records + (panel * layout->blocks + block) * layout->record_bytes;
}

/* The inputs that a micro-kernel sums in integers before it applies a scale. */
INLINE int64_t kernel_group_size(const sf_quant *q) { return min64(q->group_size, STRIP_INPUTS); }

INLINE int needs_offsets(const sf_quant *q) { return q->zero || q->offset != SF_NO_OFFSET; }

/* One chunk of one panel, unpacked. A weight is its group's scale times its byte, plus its group's offset. */
typedef struct {
    uvec unpacked[CHUNK_STRIPS][STRIP_VECTORS];
    vec scales[MAX_CHUNK_GROUPS][2], offsets[MAX_CHUNK_GROUPS][2]; /* for groups of kernel_group_size */
    const char *packed[CHUNK_STRIPS];
    const uvec *strips[CHUNK_STRIPS]; /* in `unpacked`, or the packed ones if a micro-kernel can read those */
    int64_t num_strips;
} weight_chunk;

/* Unpacks the chunk that starts at `first_strip`. With `keeps_nibbles`, its strips stay packed, two weights a byte. */
void unpack_chunk(weight_chunk *chunk, const quant_layout *layout, int64_t panel, int64_t first_strip,
                  int keeps_nibbles);

/* The row of a dequantized chunk that holds input k. The rows are dealt to streams, as float32 weights are. */
INLINE int64_t float_row(int64_t k) { return k % K_BLOCK / 2 * (CHUNK_INPUTS / STREAMS) + k / K_BLOCK * 2 + k % 2; }

/* Writes the weights of an unpacked chunk as floats, [CHUNK_INPUTS, PANEL_WIDTH]. */
void dequantize_chunk(vec (*weights)[2], const weight_chunk *chunk, const sf_quant *quant);

/* The 32 activations of one row for one strip. */
typedef struct {
    int32_t k_steps[STRIP_INPUTS / 4]; /* four int8 in each */
    float scale;
    float sums[3]; /* scaled: of the first 16, of the last 16, and of all */
} activation_strip;

/* One tile and one chunk. */
typedef struct {
    const weight_chunk *chunk;
    const activation_strip *x; /* [strips, rows] */
    int has_offsets;
    /* With each strip, the cache lines at these distances from its packed form are prefetched. */
    int64_t prefetch_start, prefetch_end;
} quant_tile_args;

/* Adds the product to sums [rows, PANEL_WIDTH]: first each group's in order, and then each group's offset. Integers add
 * exactly, so every build with FMA gives the same bits. */
typedef void quant_microkernel(float *sums, const quant_tile_args *args);

/* The micro-kernels for a format, by number of rows. */
quant_microkernel *const *quant_microkernels(const sf_quant *quant, int keeps_nibbles);

/* What pack.c and linear.c do for the other storage types. */
int64_t quant_packed_bytes(const sf_matrix *matrix);
void quant_embed(float *out, const sf_matrix *matrix, int64_t id);
int64_t quant_row_words(const sf_matrix *matrix);
void quant_pack_row(word32 *tile, int64_t rows, int64_t r, const normed_row *row, const sf_matrix *matrix);
void quant_gemm_block(float *sums, const packed_rows *packed, range tiles, const sf_matrix *matrix, range panels);
