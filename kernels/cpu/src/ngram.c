/* The n-gram lookup: finds the longest earlier match of a sequence's suffix, and of equal matches the latest. */
#include "api.h"

void sf_find_ngram(int64_t *starts, const int64_t *tokens, int64_t table_width, const int64_t *slots,
                   const int64_t *lengths, int64_t rows, int64_t min_n, int64_t max_n) {
    for (int64_t row = 0; row < rows; row++) {
        const int64_t *seq = tokens + slots[row] * table_width;
        const int64_t length = lengths[row];
        int64_t best_n = min_n - 1;
        starts[row] = 0;
        /* `start` is the position after a candidate match, where its continuation starts. */
        for (int64_t start = length - 1; start > best_n && best_n < max_n; start--) {
            int64_t n = 0;
            while (n < max_n && n < start && seq[start - 1 - n] == seq[length - 1 - n]) n++;
            if (n > best_n) {
                best_n = n;
                starts[row] = start;
            }
        }
    }
}
