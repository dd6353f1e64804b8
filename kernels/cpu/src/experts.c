/* A mixture of experts: routing, and a grouped product that reads each expert in use once.
 *
 * A pair is a row and one of its experts. The pairs are sorted by expert, each expert's GEMMs run on its own pairs, and
 * then each row sums its pairs in the order in which they were chosen. */
#include "activations.h"
#include "parallel.h"

enum { TASKS_PER_THREAD = 8 }; /* experts are cut along their outputs until there are about this many tasks */

static const double SIGMOID_SUM_EPS = 1e-6;

INLINE int64_t num_logits(const sf_routing *routing) { return routing->num_experts + routing->has_shared_expert; }
INLINE int64_t num_chosen(const sf_routing *routing) { return routing->top_k + routing->has_shared_expert; }

/* Keeps the best `top_k` so far in order, by insertion. A NaN displaces nothing. */
static void choose(int64_t *ids, const float *logits, const sf_routing *routing) {
    float best[routing->top_k];
    for (int64_t expert = 0; expert < routing->num_experts; expert++) {
        const float *bias = routing->selection_bias;
        const float rank = bias ? sigmoid(logits[expert]) + bias[expert] : logits[expert];
        int64_t place = min64(expert, routing->top_k);
        for (; place && rank > best[place - 1]; place--)
            if (place < routing->top_k) {
                best[place] = best[place - 1];
                ids[place] = ids[place - 1];
            }
        if (place < routing->top_k) {
            best[place] = rank;
            ids[place] = expert;
        }
    }
}

static void route_row(int64_t *ids, float *weights, const float *logits, const sf_routing *routing) {
    choose(ids, logits, routing);
    const double shift = logits[ids[0]];
    double total = routing->uses_sigmoid ? SIGMOID_SUM_EPS : 0;
    for (int64_t i = 0; i < routing->top_k; i++) {
        weights[i] = routing->uses_sigmoid ? sigmoid(logits[ids[i]]) : exp(logits[ids[i]] - shift);
        total += weights[i];
    }
    if (!routing->normalizes) {
        total = routing->uses_sigmoid;
        for (int64_t expert = 0; !routing->uses_sigmoid && expert < routing->num_experts; expert++)
            total += exp(logits[expert] - shift);
    }
    for (int64_t i = 0; i < routing->top_k; i++)
        weights[i] = weights[i] / total * (routing->expert_scales ? routing->expert_scales[ids[i]] : 1);
    if (routing->has_shared_expert) {
        ids[routing->top_k] = routing->num_experts;
        weights[routing->top_k] = sigmoid(logits[routing->num_experts]);
    }
}

void sf_route(int64_t *ids, float *weights, const float *logits, int64_t rows, const sf_routing *routing) {
    const int64_t chosen = num_chosen(routing);
    for (int64_t row = 0; row < rows; row++)
        route_row(ids + row * chosen, weights + row * chosen, logits + row * num_logits(routing), routing);
}

/* The parts of the scratch, which starts with that of the GEMMs. A pair's place is its index once they are sorted. */
typedef struct {
    int64_t thread_floats; /* of the GEMMs' scratch, for each thread */
    int64_t max_units;     /* of an expert */
    float *logits;         /* [rows, num_logits] */
    int64_t *ids;          /* [rows, num_chosen] */
    float *weights;        /* [rows, num_chosen] */
    int64_t *places;       /* [rows, num_chosen] */
    int64_t *rows;         /* [places] the row at each */
    int64_t *starts;       /* [num_logits + 1] each expert's first place */
    int64_t *active;       /* the number of experts that are held and in use, and then their ids */
    float *units;          /* [places, max_units]; within an expert's part, the rows have its own width */
    float *outputs;        /* [places, hidden] */
    int64_t floats;        /* of the whole scratch */
} workspace;

/* Takes `bytes` of the scratch, or with none only counts them. */
INLINE void *take(workspace *work, float *scratch, int64_t bytes) {
    void *part = scratch ? scratch + work->floats : NULL;
    work->floats += round_up(bytes, CACHE_LINE) / sizeof(float);
    return part;
}

static workspace lay_out(float *scratch, const sf_experts *layer, int64_t rows, int threads) {
    const int64_t experts = num_logits(&layer->routing);
    const int64_t pairs = rows * num_chosen(&layer->routing);
    workspace work = {0};
    for (const sf_expert *expert = layer->experts; expert < layer->experts + experts; expert++) {
        const sf_matrix *gate_up = &expert->gate_up, *down = &expert->down;
        if (!down->panels) continue;
        work.max_units = max64(work.max_units, down->inputs);
        work.thread_floats = max64(work.thread_floats, serial_linear_scratch_floats(gate_up, rows));
        work.thread_floats = max64(work.thread_floats, serial_linear_scratch_floats(down, rows));
    }
    work.floats = max64(threads * work.thread_floats, linear_scratch_floats(&layer->router, rows, threads));
    work.logits = take(&work, scratch, rows * experts * sizeof(float));
    work.ids = take(&work, scratch, pairs * sizeof(int64_t));
    work.weights = take(&work, scratch, pairs * sizeof(float));
    work.places = take(&work, scratch, pairs * sizeof(int64_t));
    work.rows = take(&work, scratch, pairs * sizeof(int64_t));
    work.starts = take(&work, scratch, (experts + 1) * sizeof(int64_t));
    work.active = take(&work, scratch, (experts + 1) * sizeof(int64_t));
    work.units = take(&work, scratch, pairs * work.max_units * sizeof(float));
    work.outputs = take(&work, scratch, pairs * layer->router.inputs * sizeof(float));
    return work;
}

int64_t experts_scratch_floats(const sf_experts *layer, int64_t rows, int threads) {
    return lay_out(NULL, layer, rows, threads).floats;
}

/* A counting sort. */
static void sort_pairs(const workspace *work, const sf_experts *layer, int64_t rows) {
    const int64_t experts = num_logits(&layer->routing);
    const int64_t chosen = num_chosen(&layer->routing);
    memset(work->starts, 0, (experts + 1) * sizeof(int64_t));
    for (int64_t pair = 0; pair < rows * chosen; pair++) work->places[pair] = work->starts[work->ids[pair] + 1]++;
    int64_t num_active = 0;
    for (int64_t expert = 0; expert < experts; expert++) {
        if (work->starts[expert + 1] && layer->experts[expert].down.panels) work->active[++num_active] = expert;
        work->starts[expert + 1] += work->starts[expert];
    }
    work->active[0] = num_active;
    for (int64_t pair = 0; pair < rows * chosen; pair++) {
        work->places[pair] += work->starts[work->ids[pair]];
        work->rows[work->places[pair]] = pair / chosen;
    }
}

/* Runs the first GEMM of every expert in use, or with `is_down` the second. */
static void multiply_groups(float *scratch, const workspace *work, const float *x, const sf_experts *layer,
                            int is_down) {
    const int64_t num_active = work->active[0];
    const int64_t parts = ceil_div(TASKS_PER_THREAD * omp_get_num_threads(), max64(1, num_active));
    const int64_t hidden = layer->router.inputs;
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < num_active * parts; task++) {
        const int64_t id = work->active[1 + task / parts];
        const sf_expert *expert = layer->experts + id;
        const int64_t first = work->starts[id];
        float *units = work->units + first * work->max_units;
        linear_args args = {.out = work->outputs + first * hidden, .x = units, .matrix = &expert->down};
        if (!is_down)
            args = (linear_args){.out = units,
                                 .x = x,
                                 .x_rows = work->rows + first,
                                 .matrix = &expert->gate_up,
                                 .norm = layer->norm,
                                 .norm_eps = layer->norm_eps};
        args.rows = work->starts[id + 1] - first;
        args.out_stride = args.matrix->outputs;
        serial_linear(scratch + omp_get_thread_num() * work->thread_floats, args, task % parts, parts);
    }
}

void parallel_experts(thread_ctx *ctx, float *out, const float *x, const float *residual, int64_t rows,
                      const sf_experts *layer) {
    const sf_routing *routing = &layer->routing;
    const int64_t chosen = num_chosen(routing);
    const int64_t hidden = layer->router.inputs;
    const workspace work = lay_out(ctx->scratch, layer, rows, omp_get_num_threads());
    parallel_linear(ctx, (linear_args){work.logits, x, rows, &layer->router, layer->router_norm, layer->norm_eps, NULL,
                                       num_logits(routing)});
#pragma omp for
    for (int64_t row = 0; row < rows; row++)
        route_row(work.ids + row * chosen, work.weights + row * chosen, work.logits + row * num_logits(routing),
                  routing);
#pragma omp single
    sort_pairs(&work, layer, rows);
    multiply_groups(ctx->scratch, &work, x, layer, 0);
    multiply_groups(ctx->scratch, &work, x, layer, 1);
#pragma omp for
    for (int64_t row = 0; row < rows; row++) {
        float sums[hidden];
        memset(sums, 0, sizeof sums);
        for (int64_t pair = row * chosen; pair < (row + 1) * chosen; pair++) {
            if (!layer->experts[work.ids[pair]].down.panels) continue;
            const float *output = work.outputs + work.places[pair] * hidden;
            for (int64_t i = 0; i < hidden; i++) sums[i] += output[i] * work.weights[pair];
        }
        for (int64_t i = 0; i < hidden; i++)
            out[row * hidden + i] = residual ? residual[row * hidden + i] + sums[i] : sums[i];
    }
}
