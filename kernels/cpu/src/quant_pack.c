/* Packs quantized weights into the layout of quant.h, and unpacks them a chunk at a time. */
#include "dot.h"
#include "quant.h"

/* The same byte four times. */
INLINE uint32_t each_byte(uint32_t byte) { return byte * 0x01010101; }

int64_t quant_packed_bytes(const sf_matrix *matrix) {
    const quant_layout layout = layout_of(matrix);
    return STREAMS * layout.stream_bytes + num_panels(matrix) * layout.blocks * layout.record_bytes;
}

/* Puts the `width` bits from `shift` of each byte of a strip into a plane, and returns the end of the plane. */
static uvec *pack_plane(uvec *plane, const uvec *strip, int width, int shift) {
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
        const int k_steps = min64(STRIP_INPUTS, row_length - strip * STRIP_INPUTS) / 4;
        uint32_t words[STRIP_INPUTS / 4][PANEL_WIDTH] = {0};
        for (int column = 0; column < PANEL_WIDTH; column++)
            for (int k_step = 0; rows[column] && k_step < k_steps; k_step++)
                memcpy(&words[k_step][column], rows[column] + strip * STRIP_INPUTS + 4 * k_step, 4);
        uvec unpacked[STRIP_VECTORS];
        memcpy(unpacked, words, sizeof unpacked);
        for (int i = 0; i < STRIP_VECTORS; i++) unpacked[i] = (uvec)((u8vec)unpacked[i] + bias);
        uvec *high_plane = pack_plane((uvec *)strip_at(layout, panel, strip), unpacked, low_bits, 0);
        pack_plane(high_plane, unpacked, quant->bits - low_bits, low_bits);
    }
}

/* Copies one output's share of one part into each of its panel's records. */
static void pack_record_part(const quant_layout *layout, const char *from, int64_t blocks, sf_quant_part part,
                             int64_t panel, int64_t column) {
    const int64_t bytes = record_part_bytes(layout->quant, part);
    const int64_t size = part < SF_SUB_SCALES ? bytes : 1; /* of one number */
    for (int64_t block = 0; block < blocks; block++, from += bytes) {
        char *to = record_at(layout, panel, block) + layout->part_start[part] + column * size;
        for (int64_t i = 0; i < bytes; i++) to[part < SF_SUB_SCALES ? i : i * PANEL_WIDTH] = from[i];
    }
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

/* Vector i of a strip, from a plane of `width` bits, moved up by `shift` bits. */
INLINE uvec plane_field(const uvec *plane, int i, int width, int shift) {
    const int position = i * width % 8;
    const uvec word = plane[i * width / 8];
    const uvec moved = position > shift ? word >> (position - shift) : word << (shift - position);
    return moved & each_byte(((1 << width) - 1) << shift);
}

/* `bits` and `has_levels` are constants, so the loop unrolls into shifts by constants. */
INLINE void unpack_strips(weight_chunk *restrict chunk, const sf_quant *quant, int bits, int has_levels) {
    const int low_bits = low_plane_bits(bits);
    for (int64_t strip = 0; strip < chunk->num_strips; strip++) {
        const uvec *restrict packed = (const uvec *)chunk->packed[strip];
        chunk->strips[strip] = chunk->unpacked[strip];
#pragma GCC unroll 16
        for (int i = 0; i < STRIP_VECTORS; i++) {
            uvec bytes = plane_field(packed, i, low_bits, 0);
            if (bits > low_bits) bytes |= plane_field(packed + 2 * low_bits, i, bits - low_bits, low_bits);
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

/* Works out a float scale and offset for each group. `offset_kind` and `has_sub_scales` are constants. */
INLINE void unpack_scales(weight_chunk *restrict chunk, const quant_layout *layout, int64_t panel, int64_t first_strip,
                          sf_offset offset_kind, int has_sub_scales) {
    const sf_quant *quant = layout->quant;
    const sf_dtype dtype = quant->scale_dtype;
    const int64_t step = kernel_group_size(quant);
    const int group_shift = __builtin_ctz(quant->group_size);
    const int block_shift = __builtin_ctz(block_inputs(quant));
    const int64_t chunk_inputs = chunk->num_strips * STRIP_INPUTS;
    const int64_t first_block = first_strip * STRIP_INPUTS >> block_shift;
    const char *records = record_at(layout, panel, first_block);
    const vec zero = splat(quant->zero);
    const int64_t prefetch_start = layout->record_bytes * (4 * CHUNK_INPUTS >> block_shift);
    for (int64_t i = 0; i < layout->record_bytes * (CHUNK_INPUTS >> block_shift); i += CACHE_LINE)
        prefetch_to_l2(records + prefetch_start + i);

    for (int64_t k = 0, group = 0; k < chunk_inputs; k += step, group++) {
        const char *record = records + (has_sub_scales ? 0 : (k >> block_shift) * layout->record_bytes);
        const char *offsets = record + layout->part_start[SF_OFFSETS];
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
            const char *factors = record + (k >> group_shift) * PANEL_WIDTH + half * LANES;
            vec scale = load_scales(record, half, dtype);
            if (has_sub_scales) scale *= load_int8(factors + layout->part_start[SF_SUB_SCALES]);
            vec offset = scale * (offset_kind == SF_ZERO_POINT ? zero + load_int8(offsets + half * LANES) : zero);
            if (offset_kind == SF_FLOAT_OFFSET)
                offset += load_scales(offsets, half, dtype) *
                          (has_sub_scales ? load_int8(factors + layout->part_start[SF_SUB_OFFSETS]) : splat(1));
            chunk->scales[group][half] = scale;
            chunk->offsets[group][half] = -offset;
        }
    }
}

void unpack_chunk(weight_chunk *chunk, const quant_layout *layout, int64_t panel, int64_t first_strip,
                  int keeps_nibbles) {
    const sf_quant *quant = layout->quant;
    chunk->num_strips = min64(CHUNK_STRIPS, layout->strips - first_strip);
    for (int64_t strip = 0; strip < chunk->num_strips; strip++) {
        chunk->packed[strip] = strip_at(layout, panel, first_strip + strip);
        chunk->strips[strip] = (const uvec *)chunk->packed[strip];
    }
    if (quant->has_levels) unpack_strips(chunk, quant, 4, 1);
    else if (quant->bits == 2) unpack_strips(chunk, quant, 2, 0);
    else if (quant->bits == 3) unpack_strips(chunk, quant, 3, 0);
    else if (quant->bits == 4 && !keeps_nibbles) unpack_strips(chunk, quant, 4, 0);
    else if (quant->bits == 5) unpack_strips(chunk, quant, 5, 0);
    else if (quant->bits == 6) unpack_strips(chunk, quant, 6, 0);

    const int has_sub_scales = quant->groups_per_block > 1;
    const int has_float_offsets = quant->offset == SF_FLOAT_OFFSET;
    if (has_sub_scales && has_float_offsets) unpack_scales(chunk, layout, panel, first_strip, SF_FLOAT_OFFSET, 1);
    else if (has_sub_scales) unpack_scales(chunk, layout, panel, first_strip, SF_NO_OFFSET, 1);
    else if (has_float_offsets) unpack_scales(chunk, layout, panel, first_strip, SF_FLOAT_OFFSET, 0);
    else if (quant->offset == SF_ZERO_POINT) unpack_scales(chunk, layout, panel, first_strip, SF_ZERO_POINT, 0);
    else unpack_scales(chunk, layout, panel, first_strip, SF_NO_OFFSET, 0);
}

/* The float8_e4m3fn in the top byte of each lane. No step makes a subnormal float, which some processors are slow at. */
INLINE vec from_float8(uvec top) {
    const vec as_normal = (vec)(((top & 0x7f000000) >> 4) + (120 << 23));
    const vec as_subnormal = fmadd(as_normal, splat(2), splat(-0x1p-6f));
    return (vec)((uvec)blend(as_subnormal < as_normal, as_subnormal, as_normal) | (top & 0x80000000));
}

void dequantize_chunk(vec (*weights)[2], const weight_chunk *chunk, const sf_quant *quant) {
    const int is_float8 = quant->is_float8;
    const int group_shift = __builtin_ctz(kernel_group_size(quant));
    for (int64_t k = 0; k < chunk->num_strips * STRIP_INPUTS; k += 4)
        for (int half = 0; half < 2; half++) {
            const uvec word = chunk->strips[k / STRIP_INPUTS][k % STRIP_INPUTS / 2 + half];
            const vec scale = chunk->scales[k >> group_shift][half];
            const vec offset = chunk->offsets[k >> group_shift][half];
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) {
                const uvec top = word << (24 - 8 * i);
                weights[float_row(k + i)][half] = is_float8 ? from_float8(top) * scale
                                                 : fmadd(__builtin_convertvector((ivec)top >> 24, vec), scale, offset);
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
