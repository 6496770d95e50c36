// Softmax and cross-entropy, a warp to a row.
#include "floats.cuh"

// A row's probabilities are `exp(x - largest) / sum`.
struct Normalizer {
    float largest, sum;
};

DEVICE Normalizer normalizer_of(const Row& row, const void* x, u64 encoding) {
    float largest = with_bits(SIGN | EXPONENT), sum = 0;
    EACH_RUN(col, row.width) {
        Run run = row.load(x, encoding, col);
        EACH(i) if (col + i < row.width) largest = fmaxf(largest, run[i]);
    }
    largest = across<WARP>(largest, Max());
    EACH_RUN(col, row.width) {
        Run run = row.load(x, encoding, col);
        EACH(i) if (col + i < row.width) sum += expf(run[i] - largest);
    }
    return {largest, across<WARP>(sum, Add())};
}

KERNEL softmax_forward(const void* x, u64 encoding, u64 rows, u64 width, void* y) {
    Row row(width);
    if (row.index >= rows) return;
    Normalizer own = normalizer_of(row, x, encoding);
    EACH_RUN(col, width) {
        Run run = row.load(x, encoding, col);
        EACH(i) run[i] = expf(run[i] - own.largest) * (1 / own.sum);
        row.store(y, encoding, col, run);
    }
}

KERNEL softmax_backward(const void* y, const void* dy, u64 encoding, u64 rows, u64 width, void* dx) {
    Row row(width);
    if (row.index >= rows) return;
    float mean = 0;
    EACH_RUN(col, width) {
        Run p = row.load(y, encoding, col), g = row.load(dy, encoding, col);
        EACH(i) mean += p[i] * g[i];
    }
    mean = across<WARP>(mean, Add());
    EACH_RUN(col, width) {
        Run p = row.load(y, encoding, col), g = row.load(dy, encoding, col);
        EACH(i) g[i] = p[i] * (g[i] - mean);
        row.store(dx, encoding, col, g);
    }
}

// `counted` gets 0 for a row that is ignored, and 1 for the others. A target out of range cannot be
// reported without making the host wait, so its loss and gradient are NaN, which skips the step.
KERNEL cross_entropy_forward(const void* logits, u64 encoding, u64 rows, u64 width, const i64* targets,
                             u64 ignores, u64 ignored, float* losses, float* counted, Normalizer* normalizers) {
    Row row(width);
    if (row.index >= rows) return;
    u64 target = targets[row.index];
    bool counts = !ignores || target != ignored;
    Normalizer own = counts && target < width ? normalizer_of(row, logits, encoding) : Normalizer{0, not_a_number()};
    if (threadIdx.x % WARP != 0) return;
    float chosen = load_floats(logits, encoding, row.index * width + (target < width ? target : 0), 1)[0];
    losses[row.index] = counts ? logf(own.sum) + (own.largest - chosen) : 0;
    counted[row.index] = counts;
    normalizers[row.index] = own;
}

KERNEL cross_entropy_backward(const void* logits, u64 encoding, u64 rows, u64 width, const i64* targets,
                              const float* counted, const Normalizer* normalizers, const float* factor, void* dx) {
    Row row(width);
    if (row.index >= rows) return;
    Normalizer own = normalizers[row.index];
    u64 target = targets[row.index];
    float gain = *factor, share = gain / own.sum;
    EACH_RUN(col, width) {
        Run g = {};
        if (counted[row.index]) {
            g = row.load(logits, encoding, col);
            EACH(i) g[i] = expf(g[i] - own.largest) * share - (col + i == target ? gain : 0);
        }
        row.store(dx, encoding, col, g);
    }
}
