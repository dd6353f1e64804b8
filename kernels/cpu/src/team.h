/* TEMPORARY ALIAS: the old names of parallel.h, for layers.c. */
#pragma once
#include "parallel.h"

typedef work_counter share;
typedef thread_ctx team;
typedef linear_args product;
#define team_linear parallel_linear
#define team_attend parallel_attention
#define linear_scratch linear_scratch_floats
#define attention_scratch attention_scratch_floats
