/* Runs every kind of layer on fixed inputs, and writes the results to stdout as floats. It reads an sf_quant for each
 * quantized format from stdin. test_neon.py builds it for other processors, which have no Python here. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"

enum { INPUTS = 288, PADDED_INPUTS = 512, OUTPUTS = 21, MAX_ROWS = 100, COUNT = MAX_ROWS * PADDED_INPUTS };

static const sf_activation SILU = {1, 0, INFINITY, 0};
static const sf_activation CLAMPED = {1.6f, 0.07f, 0.9f, 1}; /* uses every field */

static float out[COUNT];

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

static sf_matrix random_matrix(int64_t inputs, int64_t outputs, sf_dtype dtype, sf_quant quant, int gated) {
    sf_matrix matrix = {NULL, random_floats(SF_FLOAT32), inputs, outputs, dtype, gated, quant, SILU};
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
    return matrix;
}

static void run_linear(sf_dtype dtype, sf_quant quant, int gated) {
    const sf_matrix matrix = random_matrix(INPUTS, OUTPUTS, dtype, quant, gated);
    const float *x = matrix.bias;
    for (int size = 1; size <= 14; size++) {
        const int rows = size < 14 ? size : MAX_ROWS;
        sf_linear(out, x, rows, &matrix, x, 1e-5f, x, NULL, NULL, 1);
        fwrite(out, sizeof(float), rows * OUTPUTS, stdout);
    }
    if (gated) return;
    sf_embed(out, &matrix, (int64_t[]){0, 5, OUTPUTS - 1}, 3);
    fwrite(out, sizeof(float), 3 * INPUTS, stdout);
}

/* A prefill of 40 tokens, and then passes of 1 to 3, of which only the first token is confirmed. */
static void run_passes(sf_op op) {
    int64_t positions[MAX_ROWS], slots[MAX_ROWS] = {0}, blocks[] = {2, 0, 1};
    for (int i = 0; i < MAX_ROWS; i++) positions[i] = i;
    const float *x = random_floats(SF_FLOAT32);
    for (int64_t start = 0, tokens = 40; start < 46; start += tokens, tokens = tokens % 40 + 1) {
        const sf_batch batch = {
            .positions = positions + start,
            .slots = slots,
            .query_start = (int64_t[]){0, tokens},
            .block_table = blocks,
            .tokens = tokens,
            .sequences = 1,
            .table_width = 3,
            .window_table = blocks,
            .confirmed_lengths = (int64_t[]){start ? start + 1 : tokens},
            .layer_inputs = x + 7,
        };
        if (sf_run_op(out, x + start, &op, &batch, 1)) abort();
        fwrite(out, sizeof(float), tokens * op.width, stdout);
    }
}

static void run_attention(sf_dtype dtype, int64_t head_dim, int has_every_option) {
    const float *x = random_floats(SF_FLOAT32);
    sf_attention layer = {calloc(COUNT, 4), calloc(COUNT, 4), x, x, x, 4, 2, head_dim, 37, dtype, 1e-5f};
    layer.rope_pairs = has_every_option ? 5 : head_dim / 2;
    layer.scale = 0.2f;
    if (has_every_option) {
        layer.soft_cap = 1.5f;
        layer.sinks = layer.query_scales = x;
        layer.norms_values = layer.has_output_gate = 1;
    }
    run_passes((sf_op){SF_ATTENTION_OP, layer.heads * head_dim, &layer});
}

static void run_recurrent_layers(void) {
    const float *x = random_floats(SF_FLOAT32);
    const sf_short_conv conv = {calloc(COUNT, 4), x, x, .taps = 3, .channels = OUTPUTS};
    run_passes((sf_op){SF_SHORT_CONV_OP, conv.channels, &conv});
    const sf_delta_rule rule = {
        .states = calloc(COUNT, 4),
        .saved_positions = (int64_t[]){0, 0},
        .ring = calloc(COUNT, 4),
        .conv = x,
        .decay_rates = (float[]){-0.1f, -0.3f, -1, -4},
        .decay_biases = x,
        .norm = x,
        .num_states = 1,
        .key_heads = 2,
        .value_heads = 4,
        .key_dim = 20,
        .value_dim = 40,
        .taps = 4,
        .ring_length = 6,
        .norm_eps = 1e-5f,
    };
    run_passes((sf_op){SF_DELTA_RULE_OP, rule.value_heads * rule.value_dim, &rule});
}

/* Two of three experts, and a shared one. */
static void run_experts(sf_dtype dtype, sf_quant quant, int uses_sigmoid) {
    const float *x = random_floats(SF_FLOAT32);
    sf_expert experts[4];
    for (int i = 0; i < 4; i++) {
        experts[i].gate_up = random_matrix(OUTPUTS, 32, dtype, quant, 1);
        experts[i].gate_up.activation = CLAMPED;
        experts[i].down = random_matrix(32, OUTPUTS, dtype, quant, 0);
    }
    const sf_routing routing = {3, 2, uses_sigmoid, uses_sigmoid, 1, uses_sigmoid ? x : NULL, x};
    const sf_experts layer = {routing, random_matrix(OUTPUTS, 4, SF_FLOAT32, quant, 0), experts, x, x + 1, 1e-5f};
    run_passes((sf_op){SF_EXPERTS_OP, OUTPUTS, &layer});
}

static void run_small_ops(void) {
    float *x = random_floats(SF_FLOAT32);
    run_passes((sf_op){SF_NORM_OP, OUTPUTS, .norm = x, .norm_eps = 1e-5f, .adds_residual = 1, .scale = 0.7f});
    run_passes((sf_op){SF_LAYER_INPUT_OP, OUTPUTS, .activation = CLAMPED});
    sf_soft_cap(x, INPUTS + 3, 0.6f, 1);
    fwrite(x, sizeof(float), INPUTS + 3, stdout);
}

int main(void) {
    sf_quant quant = {0};
    for (sf_dtype dtype = SF_FLOAT32; dtype <= SF_INT8; dtype++)
        for (int gated = 0; gated < 2; gated++) run_linear(dtype, quant, gated);
    for (sf_dtype dtype = SF_FLOAT32; dtype < SF_INT8; dtype++)
        for (int64_t head_dim = 24; head_dim <= 64; head_dim += 40) run_attention(dtype, head_dim, 0);
    run_attention(SF_BFLOAT16, 24, 1);
    run_recurrent_layers();
    run_experts(SF_BFLOAT16, quant, 0);
    run_small_ops();
    while (fread(&quant, sizeof quant, 1, stdin))
        for (int gated = 0; gated < 2; gated++) run_linear(SF_QUANTIZED, quant, gated);
    run_experts(SF_QUANTIZED, quant, 1); /* in the last format */
}
