/* The gated delta rule. DeltaRuleSpec and DeltaRule of kernels/recurrent.py give its formula, and say how it is saved.
 *
 * A task is one value head of one sequence. The state's columns do not bear on each other, so it is cut into strips
 * that fit in L1, and each strip goes through a chunk of tokens at a time. */
#include "activations.h"
#include "parallel.h"

enum { STRIP_VECS = STATE_STRIP / LANES };

static const float L2_NORM_EPS = 1e-6f;

/* Where one sequence of a pass is. */
typedef struct {
    int64_t slot, first_row;
    int64_t start, end;       /* the positions of its rows */
    int64_t saved, confirmed; /* the position of its state before the pass, and after it */
} sequence;

/* What one head makes of one token's input. */
typedef struct {
    float *query, *key; /* [key_dim] */
    float *value;       /* [padded value_dim]; the step replaces it with the output */
    float decay, beta;
} token_step;

INLINE int64_t key_width(const sf_delta_rule *layer) { return layer->key_heads * layer->key_dim; }
INLINE int64_t output_width(const sf_delta_rule *layer) { return layer->value_heads * layer->value_dim; }
INLINE int64_t conv_channels(const sf_delta_rule *layer) { return 2 * key_width(layer) + output_width(layer); }
INLINE int64_t ring_width(const sf_delta_rule *layer) { return conv_channels(layer) + 2 * layer->value_heads; }
INLINE int64_t padded_value_dim(const sf_delta_rule *layer) { return round_up(layer->value_dim, STATE_STRIP); }
INLINE int64_t head_floats(const sf_delta_rule *layer) { return layer->key_dim * padded_value_dim(layer); }
INLINE int64_t step_floats(const sf_delta_rule *layer) {
    return 2 * round_up(layer->key_dim, STATE_STRIP) + padded_value_dim(layer);
}

/* Returns 0 for padding. */
INLINE int locate(sequence *seq, const sf_delta_rule *layer, const sf_batch *batch, int64_t index) {
    seq->first_row = batch->query_start[index];
    const int64_t rows = batch->query_start[index + 1] - seq->first_row;
    if (!rows || batch->slots[seq->first_row] >= layer->num_states) return 0;
    seq->slot = batch->slots[seq->first_row];
    seq->start = batch->positions[seq->first_row];
    seq->end = seq->start + rows;
    seq->saved = seq->start ? layer->saved_positions[seq->slot] : 0;
    seq->confirmed = batch->confirmed_lengths ? min64(batch->confirmed_lengths[index], seq->end) : seq->end;
    seq->confirmed = max64(seq->confirmed, seq->saved);
    return 1;
}

INLINE float *ring_row(const sf_delta_rule *layer, const sequence *seq, int64_t position) {
    return layer->ring + (seq->slot * layer->ring_length + position % layer->ring_length) * ring_width(layer);
}

/* The pass's own row at a position. It starts with z. */
INLINE const float *new_row(const float *x, const sf_delta_rule *layer, const sequence *seq, int64_t position) {
    return x + (seq->first_row + position - seq->start) * (output_width(layer) + ring_width(layer));
}

/* The input at any position from 0, without z. */
INLINE const float *input_at(const float *x, const sf_delta_rule *layer, const sequence *seq, int64_t position) {
    return position < seq->start ? ring_row(layer, seq, position)
                                 : new_row(x, layer, seq, position) + output_width(layer);
}

/* The convolution and SiLU, for `count` channels from `first`. `inputs` has a row for each tap, or NULL for zeros.
 * `out` is padded with zeros to whole strips. */
INLINE void convolve(float *out, const float *const *inputs, const sf_delta_rule *layer, int64_t first, int64_t count) {
    for (int64_t i = 0; i < round_up(count, STATE_STRIP); i += LANES) {
        vec sum = splat(0);
        for (int64_t tap = 0; tap < layer->taps; tap++)
            if (inputs[tap]) {
                const vec weight = load_partial(layer->conv + tap * conv_channels(layer) + first + i, count - i, 0);
                sum = fmadd(weight, load_partial(inputs[tap] + first + i, count - i, 0), sum);
            }
        store_vec(out + i, silu_vec(sum));
    }
}

INLINE void scale_to_length(float *x, int64_t count, float length) {
    const float scale = rms_scale(x, count, L2_NORM_EPS / count) * length / sqrtf(count);
    for (int64_t i = 0; i < count; i++) x[i] *= scale;
}

/* `scratch` has step_floats. */
static token_step prepare_step(float *scratch, const float *x, const sf_delta_rule *layer, const sequence *seq,
                               int64_t head, int64_t position) {
    const int64_t dim = layer->key_dim;
    const int64_t key_head =
        layer->tiles_key_heads ? head % layer->key_heads : head / (layer->value_heads / layer->key_heads);
    const float *inputs[layer->taps];
    for (int64_t tap = 0, at = position - layer->taps + 1; tap < layer->taps; tap++, at++)
        inputs[tap] = at < 0 ? NULL : input_at(x, layer, seq, at);

    token_step step = {scratch, scratch + round_up(dim, STATE_STRIP), scratch + 2 * round_up(dim, STATE_STRIP)};
    convolve(step.query, inputs, layer, key_head * dim, dim);
    convolve(step.key, inputs, layer, key_width(layer) + key_head * dim, dim);
    convolve(step.value, inputs, layer, 2 * key_width(layer) + head * layer->value_dim, layer->value_dim);
    scale_to_length(step.query, dim, 1 / sqrtf(dim));
    scale_to_length(step.key, dim, 1);

    const float *b = inputs[layer->taps - 1] + conv_channels(layer);
    const double a = b[layer->value_heads + head] + layer->decay_biases[head];
    const double softplus = a > 40 ? a : log1p(exp(a));
    step.decay = exp(layer->decay_rates[head] * softplus);
    step.beta = sigmoid(b[head]);
    return step;
}

/* Takes one token on the strip of columns from `column`. The strip [key_dim, STATE_STRIP] goes from `from` to `to`,
 * which may be the same. */
INLINE void step_strip(float *to, const float *from, const token_step *step, int64_t column, int64_t key_dim) {
    vec sums[STRIP_VECS] = {0}, deltas[STRIP_VECS];
    for (int64_t i = 0; i < key_dim; i++)
#pragma GCC unroll 8
        for (int v = 0; v < STRIP_VECS; v++)
            sums[v] = fmadd(splat(step->key[i]), load_vec(from + i * STATE_STRIP + v * LANES), sums[v]);
    const vec decay = splat(step->decay);
#pragma GCC unroll 8
    for (int v = 0; v < STRIP_VECS; v++) {
        deltas[v] = (load_vec(step->value + column + v * LANES) - sums[v] * decay) * step->beta;
        sums[v] = splat(0);
    }
    const float *keys = step->key, *queries = step->query;
    for (int64_t i = 0; i < key_dim; i++) {
        const vec key = splat(keys[i]), query = splat(queries[i]);
        /* The next strip, which in decoding comes from memory. */
        for (int line = 0; line < STATE_STRIP; line += CACHE_LINE / sizeof(float))
            prefetch_to_l2(from + (key_dim + i) * STATE_STRIP + line);
#pragma GCC unroll 8
        for (int v = 0; v < STRIP_VECS; v++) {
            const vec state = fmadd(key, deltas[v], load_vec(from + i * STATE_STRIP + v * LANES) * decay);
            store_vec(to + i * STATE_STRIP + v * LANES, state);
            sums[v] = fmadd(query, state, sums[v]);
        }
    }
#pragma GCC unroll 8
    for (int v = 0; v < STRIP_VECS; v++) store_vec(step->value + column + v * LANES, sums[v]);
}

/* out = norm(output) * silu(gates), for one head. */
INLINE void norm_and_gate(float *out, const float *output, const float *gates, const sf_delta_rule *layer) {
    const int64_t dim = layer->value_dim;
    const float scale = rms_scale(output, dim, layer->norm_eps);
    for (int64_t i = 0; i < dim; i += LANES) {
        const vec normed = load_vec(output + i) * scale * load_partial(layer->norm + i, dim - i, 0);
        store_partial(out + i, normed * silu_vec(load_partial(gates + i, dim - i, 0)), dim - i);
    }
}

/* The snapshot to take once the state has been saved up to `position`, which is above 0. */
INLINE int64_t snapshot_at(const sf_batch *batch, const sequence *seq, int64_t position) {
    if (!batch->snapshot_table || position % BLOCK || position > seq->confirmed) return NO_SNAPSHOT;
    return batch->snapshot_table[seq->slot * batch->table_width + position / BLOCK - 1];
}

static void run_head(float *out, const float *x, const sf_delta_rule *layer, const sf_batch *batch, const sequence *seq,
                     int64_t head, float *scratch) {
    const int64_t floats = head_floats(layer);
    float *saved = layer->states + (seq->slot * layer->value_heads + head) * floats;
    float *unsaved = scratch; /* the state past the confirmed position */
    if (!seq->start) memset(saved, 0, floats * sizeof(float));
    /* A chunk ends where a block does, as a snapshot may be due there. */
    for (int64_t first = seq->saved, end; first < seq->end; first = end) {
        end = min64(seq->end, round_up(first + 1, BLOCK));
        token_step steps[BLOCK];
        for (int64_t i = 0; i < end - first; i++)
            steps[i] = prepare_step(scratch + floats + i * step_floats(layer), x, layer, seq, head, first + i);
        for (int64_t column = 0; column < layer->value_dim; column += STATE_STRIP)
            for (int64_t position = first; position < end; position++) {
                const float *from = (position <= seq->confirmed ? saved : unsaved) + column * layer->key_dim;
                float *to = (position < seq->confirmed ? saved : unsaved) + column * layer->key_dim;
                step_strip(to, from, steps + position - first, column, layer->key_dim);
            }
        for (int64_t position = max64(first, seq->start); position < end; position++) {
            float *out_row = out + (seq->first_row + position - seq->start) * output_width(layer);
            const float *gates = new_row(x, layer, seq, position) + head * layer->value_dim;
            norm_and_gate(out_row + head * layer->value_dim, steps[position - first].value, gates, layer);
        }
        const int64_t snapshot = snapshot_at(batch, seq, end);
        if (snapshot != NO_SNAPSHOT)
            memcpy(layer->snapshot_states + (snapshot * layer->value_heads + head) * floats, saved,
                   floats * sizeof(float));
    }
}

/* Gives each new snapshot its last inputs, and then puts the pass's own in the ring. */
static void keep_inputs(const float *x, const sf_delta_rule *layer, const sf_batch *batch, const sequence *seq) {
    const int64_t channels = conv_channels(layer);
    const int64_t earlier = layer->taps - 1;
    for (int64_t position = round_up(seq->saved + 1, BLOCK); position <= seq->confirmed; position += BLOCK) {
        const int64_t snapshot = snapshot_at(batch, seq, position);
        for (int64_t i = max64(0, earlier - position); snapshot != NO_SNAPSHOT && i < earlier; i++)
            memcpy(layer->snapshot_inputs + (snapshot * earlier + i) * channels,
                   input_at(x, layer, seq, position - earlier + i), channels * sizeof(float));
    }
    for (int64_t position = max64(seq->start, seq->confirmed - earlier); position < seq->end; position++)
        memcpy(ring_row(layer, seq, position), input_at(x, layer, seq, position), ring_width(layer) * sizeof(float));
    layer->saved_positions[seq->slot] = seq->confirmed;
}

/* Each thread has one head's state, and a chunk of steps. */
int64_t delta_rule_scratch_floats(const sf_delta_rule *layer, int threads) {
    return threads * (head_floats(layer) + BLOCK * step_floats(layer));
}

void parallel_delta_rule(float *out, const float *x, const sf_delta_rule *layer, const sf_batch *batch,
                         float *scratch) {
    scratch += delta_rule_scratch_floats(layer, omp_get_thread_num());
    sequence seq;
#pragma omp for collapse(2) schedule(dynamic)
    for (int64_t index = 0; index < batch->sequences; index++)
        for (int64_t head = 0; head < layer->value_heads; head++)
            if (locate(&seq, layer, batch, index)) run_head(out, x, layer, batch, &seq, head, scratch);
#pragma omp for
    for (int64_t index = 0; index < batch->sequences; index++)
        if (locate(&seq, layer, batch, index)) keep_inputs(x, layer, batch, &seq);
}
