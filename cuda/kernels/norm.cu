// RMS norm and layer norm, a warp to a row. Weights and biases are F32.
#include "floats.cuh"

struct Statistics {
    float mean;
    // The reciprocal of the standard deviation.
    float gain;
};

DEVICE Run load_vector(const float* vector, u64 col, u64 width) {
    return load_floats(vector, F32, col, run_length(col, width));
}

// `bias` may be null.
KERNEL norm_forward(const void* x, u64 encoding, u64 rows, u64 width, const float* weight, const float* bias,
                    float eps, u64 remove_mean, void* y, Statistics* statistics) {
    Row row(width);
    if (row.index >= rows) return;
    float sum = 0, squares = 0;
    if (remove_mean) EACH_RUN(col, width) {
        Run run = row.load(x, encoding, col);
        EACH(i) sum += run[i];
    }
    float mean = across<WARP>(sum, Add()) / width;
    EACH_RUN(col, width) {
        Run run = row.load(x, encoding, col);
        EACH(i) if (col + i < width) squares += (run[i] - mean) * (run[i] - mean);
    }
    float gain = 1 / sqrtf(across<WARP>(squares, Add()) / width + eps);
    if (threadIdx.x % WARP == 0) statistics[row.index] = {mean, gain};
    EACH_RUN(col, width) {
        Run run = row.load(x, encoding, col), scale = load_vector(weight, col, width);
        Run shift = bias ? load_vector(bias, col, width) : Run{};
        EACH(i) run[i] = (run[i] - mean) * gain * scale[i] + shift[i];
        row.store(y, encoding, col, run);
    }
}

KERNEL norm_backward(const void* x, const void* dy, u64 encoding, u64 rows, u64 width, const float* weight,
                     const Statistics* statistics, u64 remove_mean, void* dx) {
    Row row(width);
    if (row.index >= rows) return;
    Statistics own = statistics[row.index];
    float total = 0, along = 0;
    EACH_RUN(col, width) {
        Run input = row.load(x, encoding, col), g = row.load(dy, encoding, col), scale = load_vector(weight, col, width);
        EACH(i) total += g[i] * scale[i], along += g[i] * scale[i] * ((input[i] - own.mean) * own.gain);
    }
    float shift = remove_mean ? across<WARP>(total, Add()) / width : 0;
    along = across<WARP>(along, Add()) / width;
    EACH_RUN(col, width) {
        Run input = row.load(x, encoding, col), g = row.load(dy, encoding, col), scale = load_vector(weight, col, width);
        EACH(i) g[i] = (g[i] * scale[i] - shift - (input[i] - own.mean) * own.gain * along) * own.gain;
        row.store(dx, encoding, col, g);
    }
}

// The gradient of a bias, or with `x` that of a norm's weight, for each `strip` rows. A thread takes
// one run of one strip.
KERNEL sum_columns(const void* dy, const void* x, const Statistics* statistics, u64 encoding, u64 rows,
                   u64 width, u64 strip, float* of_strip) {
    u64 per_row = divided_up(width, RUN), index = thread_index() / per_row, col = thread_index() % per_row * RUN;
    if (index * strip >= rows) return;
    int count = run_length(col, width);
    Run sum = {};
    for (u64 row = index * strip; row < rows && row < (index + 1) * strip; row++) {
        Run g = load_floats(dy, encoding, row * width + col, count);
        if (x) {
            Run input = load_floats(x, encoding, row * width + col, count);
            Statistics own = statistics[row];
            EACH(i) g[i] *= (input[i] - own.mean) * own.gain;
        }
        EACH(i) sum[i] += g[i];
    }
    store_floats(of_strip, F32, index * width + col, count, sum);
}
