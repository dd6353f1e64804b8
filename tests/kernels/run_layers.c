/* Runs every kind of layer on fixed inputs, and writes the results to stdout as floats. It reads an sf_quant for each
 * quantized format from stdin. test_neon.py builds it for other processors, which have no Python here. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"

enum { INPUTS = 288, PADDED_INPUTS = 512, OUTPUTS = 21, MAX_ROWS = 100, COUNT = MAX_ROWS * PADDED_INPUTS };

static uint32_t random_bits(void) {
    static uint64_t state;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state >> 32;
}

/* Numbers of either sign, from 1/4 up to 1. */
static void *random_floats(sf_dtype dtype) {
    uint32_t *words = malloc(COUNT * sizeof *words);
    for (int i = 0; i < COUNT; i++)
        words[i] = dtype == SF_FLOAT32   ? (random_bits() & 0x80ffffff) + 0x3e800000
                   : dtype == SF_FLOAT16 ? (random_bits() & 0x87ff87ff) + 0x34003400
                                         : (random_bits() & 0x80ff80ff) + 0x3e803e80;
    return words;
}

static void *random_integers(int lowest, int bits) {
    int8_t *integers = malloc(COUNT);
    for (int i = 0; i < COUNT; i++) integers[i] = lowest + (int)(random_bits() % (1 << bits));
    return integers;
}

static void run_linear(sf_dtype dtype, sf_quant quant, int gated) {
    static float out[COUNT];
    const float *x = random_floats(SF_FLOAT32);
    sf_matrix matrix = {NULL, x, INPUTS, OUTPUTS, dtype, gated, quant};
    const int64_t bytes = (sf_packed_bytes(&matrix) + 63) / 64 * 64;
    matrix.panels = memset(aligned_alloc(64, bytes), 0, bytes);
    const void *weights[2], *scales[2];
    sf_quant_source sources[2];
    for (int part = 0; part < 2; part++) {
        weights[part] = dtype == SF_INT8 ? random_integers(-128, 8) : random_floats(dtype);
        scales[part] = random_floats(SF_BFLOAT16);
        sources[part].integers = random_integers(quant.min_integer, quant.bits);
        sources[part].parts[SF_SCALES] = random_floats(quant.scale_dtype);
        sources[part].parts[SF_OFFSETS] = random_floats(quant.scale_dtype);
        sources[part].parts[SF_SUB_SCALES] = random_integers(-128, 8);
        sources[part].parts[SF_SUB_OFFSETS] = random_integers(0, 6);
    }
    if (dtype == SF_QUANTIZED) sf_pack_quantized(&matrix, sources, 1);
    else sf_pack(&matrix, weights, scales, 1);
    for (int size = 1; size <= 14; size++) {
        const int rows = size < 14 ? size : MAX_ROWS;
        sf_linear(out, x, rows, &matrix, x, 1e-5f, x, NULL, NULL, 1);
        fwrite(out, sizeof(float), rows * OUTPUTS, stdout);
    }
    if (gated) return;
    sf_embed(out, &matrix, (int64_t[]){0, 5, OUTPUTS - 1}, 3);
    fwrite(out, sizeof(float), 3 * INPUTS, stdout);
}

/* A prefill of 40 tokens, and then passes of 1 to 3. */
static void run_attention(sf_dtype dtype, int64_t head_dim) {
    static float out[COUNT];
    int64_t positions[MAX_ROWS], slots[MAX_ROWS] = {0};
    for (int i = 0; i < MAX_ROWS; i++) positions[i] = i;
    const float *x = random_floats(SF_FLOAT32);
    const sf_attention layer = {calloc(COUNT, 4), calloc(COUNT, 4), x, x, x, 4, 2, head_dim, 37, dtype, 1e-5f};
    for (int64_t start = 0, tokens = 40; start < 46; start += tokens, tokens = tokens % 40 + 1) {
        const sf_batch batch = {positions + start, slots, (int64_t[]){0, tokens}, (int64_t[]){2, 0, 1}, tokens, 1, 3};
        sf_attend(out, x + start, &layer, &batch, 1);
        fwrite(out, sizeof(float), tokens * layer.heads * head_dim, stdout);
    }
}

int main(void) {
    sf_quant quant = {0};
    for (sf_dtype dtype = SF_FLOAT32; dtype <= SF_INT8; dtype++)
        for (int gated = 0; gated < 2; gated++) run_linear(dtype, quant, gated);
    for (sf_dtype dtype = SF_FLOAT32; dtype < SF_INT8; dtype++)
        for (int64_t head_dim = 24; head_dim <= 64; head_dim += 40) run_attention(dtype, head_dim);
    while (fread(&quant, sizeof quant, 1, stdin))
        for (int gated = 0; gated < 2; gated++) run_linear(SF_QUANTIZED, quant, gated);
}
