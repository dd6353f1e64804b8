/* Packs quantized weights into the layout of quant.h, and unpacks them a chunk at a time. */
#include "dot.h"
#include "quant.h"

enum { PREFETCH_CHUNKS = 4 }; /* how far ahead the records are prefetched */

int64_t quant_packed_bytes(const sf_matrix *matrix) {
    const quant_layout layout = layout_of(matrix);
    return STREAMS * layout.stream_bytes + num_panels(matrix) * layout.blocks * layout.record_bytes;
}

/* Puts the `width` bits from `shift` of each byte of a strip into a plane, and returns the end of the plane. */
INLINE uvec *pack_plane(uvec *restrict plane, const uvec *strip, int width, int shift) {
#pragma GCC unroll 16
    for (int i = 0; width && i < STRIP_VECTORS; i++)
        plane[i * width / 8] |= (strip[i] >> shift & each_byte((1 << width) - 1)) << i * width % 8;
    return plane + 2 * width;
}

static void pack_strips(const quant_layout *layout, const int8_t *const *rows, int64_t row_length, int64_t panel) {
    const sf_quant *quant = layout->quant;
    const int low_bits = low_plane_bits(quant->bits);
    const uint8_t bias = quant->bits < 8 ? -quant->min_integer : 0;
    for (int64_t strip = 0; strip < layout->strips; strip++) {
        /* Groups of 16 may end half way through the last strip. */
        const int is_whole = (strip + 1) * STRIP_INPUTS <= row_length;
        uint32_t words[STRIP_INPUTS / 4][PANEL_WIDTH] = {0};
        for (int column = 0; column < PANEL_WIDTH; column++)
            if (rows[column]) {
                const int8_t *from = rows[column] + strip * STRIP_INPUTS;
                for (int k_step = 0; k_step < 4; k_step++) memcpy(&words[k_step][column], from + 4 * k_step, 4);
                if (is_whole)
                    for (int k_step = 4; k_step < 8; k_step++) memcpy(&words[k_step][column], from + 4 * k_step, 4);
            }
        uvec unpacked[STRIP_VECTORS];
        memcpy(unpacked, words, sizeof unpacked);
        for (int i = 0; i < STRIP_VECTORS; i++) unpacked[i] = (uvec)((u8vec)unpacked[i] + bias);
        uvec *low_plane = (uvec *)strip_at(layout, panel, strip);
        uvec *high_plane = low_bits == 4 ? pack_plane(low_plane, unpacked, 4, 0) /* the commonest, as a constant */
                                         : pack_plane(low_plane, unpacked, low_bits, 0);
        pack_plane(high_plane, unpacked, quant->bits - low_bits, low_bits);
    }
}

/* Copies one output's share of one part into each of its panel's records. */
static void pack_record_part(const quant_layout *layout, const char *from, int64_t blocks, sf_quant_part part,
                             int64_t panel, int64_t column) {
    const int64_t bytes = record_part_bytes(layout->quant, part);
    const int64_t size = part < SF_SUB_SCALES ? bytes : 1; /* of one number */
    const int64_t step = part < SF_SUB_SCALES ? 1 : PANEL_WIDTH;
    const int64_t record_bytes = layout->record_bytes;
    char *to = record_at(layout, panel, 0) + layout->part_start[part] + column * size;
    for (int64_t i = 0; i < bytes; i++)
        for (int64_t block = 0; block < blocks; block++) to[block * record_bytes + i * step] = from[block * bytes + i];
}

void sf_pack_quantized(const sf_matrix *matrix, const sf_quant_source *sources, int threads) {
    const quant_layout layout = layout_of(matrix);
    const int64_t blocks = ceil_div(matrix->inputs, block_inputs(&matrix->quant));
    const int64_t row_length = blocks * block_inputs(&matrix->quant);
    const int64_t panel_outputs = outputs_per_panel(matrix);
#pragma omp parallel for num_threads(threads)
    for (int64_t panel = 0; panel < num_panels(matrix); panel++) {
        const int8_t *rows[PANEL_WIDTH] = {0}; /* NULL past the last output */
        for (int64_t column = 0; column < PANEL_WIDTH; column++) {
            const sf_quant_source *source = sources + column / panel_outputs;
            const int64_t output = panel * panel_outputs + column % panel_outputs;
            if (output >= matrix->outputs) continue;
            rows[column] = source->integers + output * row_length;
            for (int part = 0; part < SF_QUANT_PARTS; part++) {
                const int64_t row_bytes = blocks * record_part_bytes(&matrix->quant, part);
                if (row_bytes)
                    pack_record_part(&layout, source->parts[part] + output * row_bytes, blocks, part, panel, column);
            }
        }
        pack_strips(&layout, rows, row_length, panel);
    }
}

/* `bits` and `has_levels` are constants, so the loop unrolls into shifts by constants. */
INLINE void unpack_strips(weight_chunk *restrict chunk, const sf_quant *quant, int bits, int has_levels) {
    for (int64_t strip = 0; strip < chunk->num_strips; strip++) {
        const uvec *restrict packed = (const uvec *)chunk->packed[strip];
        chunk->strips[strip] = chunk->unpacked[strip];
#pragma GCC unroll 16
        for (int i = 0; i < STRIP_VECTORS; i++) {
            const uvec bytes = unpack_vector(packed, i, bits);
            chunk->unpacked[strip][i] = has_levels ? lookup_bytes(quant->levels, bytes) : bytes;
        }
    }
}

/* Loads one half of a row of scales or float offsets. */
INLINE vec load_scales(const char *row, int half, sf_dtype dtype) {
    if (dtype == SF_FLOAT32) return load_vec((const float *)row + half * LANES);
    if (dtype == SF_FLOAT16) return load_float16((const uint16_t *)row + half * LANES);
    uint16_t __attribute__((vector_size(2 * LANES))) bits;
    memcpy(&bits, row + half * sizeof bits, sizeof bits);
    return (vec)(__builtin_convertvector(bits, uvec) << 16);
}

/* Works out a float scale and offset for each group of a format whose blocks are one group each. `kind` is a constant.
 */
INLINE void unpack_scales(weight_chunk *restrict chunk, const quant_layout *layout, const char *records,
                          sf_offset kind) {
    const sf_quant *quant = layout->quant;
    const sf_dtype dtype = quant->scale_dtype;
    const int64_t groups = chunk->num_strips * (kernel_group_size(quant) < STRIP_INPUTS ? 2 : 1);
    const int shift = __builtin_ctz(quant->group_size) - __builtin_ctz(kernel_group_size(quant));
    const vec shift_by = splat(quant->center - quant->zero);
    const int has_offsets = needs_offsets(quant);
    for (int64_t group = 0; group < groups; group++) {
        const char *record = records + (group >> shift) * layout->record_bytes;
        const char *offsets = record + layout->part_start[SF_OFFSETS];
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
            const vec scale = load_scales(record, half, dtype);
            chunk->scales[group][half] = scale;
            if (!has_offsets) continue;
            const vec offset =
                scale * (kind == SF_ZERO_POINT ? shift_by - load_int8(offsets + half * LANES) : shift_by);
            chunk->offsets[group][half] = kind == SF_FLOAT_OFFSET ? offset - load_scales(offsets, half, dtype) : offset;
        }
    }
}

/* The same for a format with sub-scales, whose block is a chunk. */
INLINE void unpack_sub_scales(weight_chunk *restrict chunk, const quant_layout *layout, const char *record,
                              sf_offset kind) {
    const sf_quant *quant = layout->quant;
    const int64_t groups = chunk->num_strips * (kernel_group_size(quant) < STRIP_INPUTS ? 2 : 1);
    const int shift = __builtin_ctz(quant->group_size) - __builtin_ctz(kernel_group_size(quant));
    const vec shift_by = splat(quant->center - quant->zero);
    const int has_offsets = needs_offsets(quant);
    const char *sub_scales = record + layout->part_start[SF_SUB_SCALES];
    const char *sub_offsets = record + layout->part_start[SF_SUB_OFFSETS];
    vec block_scales[2], block_offsets[2];
    for (int half = 0; half < 2; half++) {
        block_scales[half] = load_scales(record, half, quant->scale_dtype);
        if (kind == SF_FLOAT_OFFSET)
            block_offsets[half] = -load_scales(record + layout->part_start[SF_OFFSETS], half, quant->scale_dtype);
    }
    for (int64_t group = 0; group < groups; group++)
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
            const int64_t index = (group >> shift) * PANEL_WIDTH + half * LANES;
            const vec scale = block_scales[half] * load_int8(sub_scales + index);
            chunk->scales[group][half] = scale;
            if (kind == SF_FLOAT_OFFSET)
                chunk->offsets[group][half] =
                    fmadd(block_offsets[half], load_int8(sub_offsets + index), scale * shift_by);
            else if (has_offsets) chunk->offsets[group][half] = scale * shift_by;
        }
}

void unpack_chunk(weight_chunk *chunk, const quant_layout *layout, int64_t panel, int64_t first_strip,
                  int stays_packed) {
    const sf_quant *quant = layout->quant;
    chunk->num_strips = min64(CHUNK_STRIPS, layout->strips - first_strip);
    for (int64_t strip = 0; strip < chunk->num_strips; strip++) {
        chunk->packed[strip] = strip_at(layout, panel, first_strip + strip);
        chunk->strips[strip] = (const uvec *)chunk->packed[strip];
    }
    if (!stays_packed) switch (quant->bits) {
            case 2:
                unpack_strips(chunk, quant, 2, 0);
                break;
            case 3:
                unpack_strips(chunk, quant, 3, 0);
                break;
            case 4:
                quant->has_levels ? unpack_strips(chunk, quant, 4, 1) : unpack_strips(chunk, quant, 4, 0);
                break;
            case 5:
                unpack_strips(chunk, quant, 5, 0);
                break;
            case 6:
                unpack_strips(chunk, quant, 6, 0);
                break;
        }

    const int block_shift = __builtin_ctz(block_inputs(quant));
    const char *records = record_at(layout, panel, first_strip * STRIP_INPUTS >> block_shift);
    const int64_t chunk_bytes = layout->record_bytes * (CHUNK_INPUTS >> block_shift);
    for (int64_t i = 0; i < chunk_bytes; i += CACHE_LINE) prefetch_to_l2(records + PREFETCH_CHUNKS * chunk_bytes + i);
    const int has_sub_scales = quant->groups_per_block > 1;
    const int has_float_offsets = quant->offset == SF_FLOAT_OFFSET;
    if (has_sub_scales && has_float_offsets) unpack_sub_scales(chunk, layout, records, SF_FLOAT_OFFSET);
    else if (has_sub_scales) unpack_sub_scales(chunk, layout, records, SF_NO_OFFSET);
    else if (has_float_offsets) unpack_scales(chunk, layout, records, SF_FLOAT_OFFSET);
    else if (quant->offset == SF_ZERO_POINT) unpack_scales(chunk, layout, records, SF_ZERO_POINT);
    else unpack_scales(chunk, layout, records, SF_NO_OFFSET);
}

/* The float8_e4m3fn in the top byte of each lane. No step makes a subnormal float, which some processors are slow at.
 */
INLINE vec from_float8(uvec top) {
    const vec as_normal = (vec)(((top & 0x7f000000) >> 4) + (120 << 23));
    const vec as_subnormal = fmadd(as_normal, splat(2), splat(-0x1p-6f));
    return (vec)((uvec)blend(as_subnormal < as_normal, as_subnormal, as_normal) | (top & 0x80000000));
}

void dequantize_chunk(vec (*weights)[2], const weight_chunk *chunk, const sf_quant *quant) {
    const int is_float8 = quant->is_float8;
    const int center = quant->center;
    const int group_shift = __builtin_ctz(kernel_group_size(quant));
    for (int64_t k = 0; k < chunk->num_strips * STRIP_INPUTS; k += 4)
        for (int half = 0; half < 2; half++) {
            const uvec word = chunk->strips[k / STRIP_INPUTS][k % STRIP_INPUTS / 2 + half];
            const vec scale = chunk->scales[k >> group_shift][half];
            const vec offset = needs_offsets(quant) ? chunk->offsets[k >> group_shift][half] : splat(0);
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) {
                const uvec top = word << (24 - 8 * i);
                weights[float_row(k + i)][half] =
                    is_float8 ? from_float8(top) * scale
                              : fmadd(__builtin_convertvector(((ivec)top >> 24) - center, vec), scale, offset);
            }
        }
}

void quant_embed(float *out, const sf_matrix *matrix, int64_t id) {
    const quant_layout layout = layout_of(matrix);
    for (int64_t first = 0; first < matrix->inputs; first += CHUNK_INPUTS) {
        weight_chunk chunk;
        vec weights[CHUNK_INPUTS][2];
        unpack_chunk(&chunk, &layout, id / PANEL_WIDTH, first / STRIP_INPUTS, 0);
        dequantize_chunk(weights, &chunk, &matrix->quant);
        for (int64_t k = 0; k < min64(CHUNK_INPUTS, matrix->inputs - first); k++)
            memcpy(out + first + k, (float *)weights[float_row(k)] + id % PANEL_WIDTH, sizeof(float));
    }
}
