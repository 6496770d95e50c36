// What is left to do after a GEMM that could not write its result directly.
#include "floats.cuh"

// Drops the padding of `product`, whose rows are `stride` apart, applies the scales and the bias
// (either may be null), and rounds. `a` may have a scale for each row of the product, and `b` one for
// each column. A warp takes a row.
KERNEL finish_product(const float* product, u64 rows, u64 cols, u64 stride, const float* a_scale, u64 a_has_rows,
                      const float* b_scale, u64 b_has_rows, const float* bias, void* out, u64 encoding) {
    Row row(cols);
    if (row.index >= rows) return;
    EACH_RUN(col, cols) {
        Run y = Row(stride).load(product, F32, col);
        if (a_scale) {
            float a = a_scale[a_has_rows ? row.index : 0];
            Run b;
            if (b_has_rows) b = load_floats(b_scale, F32, col, run_length(col, cols));
            else EACH(i) b[i] = *b_scale;
            EACH(i) y[i] = y[i] * a * b[i];
        }
        if (bias) {
            Run shift = load_floats(bias, F32, col, run_length(col, cols));
            EACH(i) y[i] += shift[i];
        }
        row.store(out, encoding, col, y);
    }
}
