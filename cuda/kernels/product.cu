// What is left to do after a GEMM that could not write its result directly.
#include "floats.cuh"

// Drops the padding of `product`, whose rows are `stride` apart, applies the scales and the bias
// (either may be null), and rounds. A warp takes a row.
KERNEL finish_product(const float* product, u64 rows, u64 cols, u64 stride, const float* a_scale,
                      const float* b_scale, const float* bias, void* out, u64 encoding) {
    Row row(cols);
    if (row.index >= rows) return;
    EACH_RUN(col, cols) {
        Run y = Row(stride).load(product, F32, col);
        if (a_scale) EACH(i) y[i] = y[i] * *a_scale * *b_scale;
        if (bias) {
            Run shift = load_floats(bias, F32, col, run_length(col, cols));
            EACH(i) y[i] += shift[i];
        }
        row.store(out, encoding, col, y);
    }
}
