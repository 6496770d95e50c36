// The means of a factored second moment, with the same bits as src/kernels/adam/factored.rs.
#include "jobs.cuh"

constexpr float LARGEST_MEAN = 1e30f;

DEVICE float moved(float mean, float sum, u64 count, const Coefficients& c) {
    return mean * c.beta2 + fminf(sum / (float)count, LARGEST_MEAN) * c.gain2;
}

// The sum of a team's block, by folding it in half again and again. The whole team must call.
DEVICE float folded(Run x) {
    EACH(i) x[i] = across<TEAM>(x[i], Add());
    UNROLLED(fold, 4) UNROLLED(i, RUN / 2) if (i < RUN / 2 >> fold) x[i] += x[i + (RUN / 2 >> fold)];
    return x[0];
}

DEVICE void add_squares(Run& sums, const Job& job, const Array* terms, const Place& place) {
    Run g = load_gradient(job, terms, place), w = {};
    if (job.coefficients.l2 != 0) w = load(job.target, place);
    EACH(i) {
        float x = fmaf(g[i], job.coefficients.gradient_scale, w[i] * job.coefficients.l2);
        sums[i] = fmaf(x, x, sums[i]);
    }
}

// Whether a lazy step passes over the row.
DEVICE bool is_absent(const Job& job, u64 row) { return job.visits && job.slot_of_row[row] == ABSENT; }

// A team for each row, which moves its mean. Then a team for each block of each strip, which sums its columns.
KERNEL_FOR(1) factored_squares(const Job* __restrict__ jobs, u64 count, const Array* __restrict__ terms) {
    const Job& job = job_of_group(jobs, count);
    if (is_shut(job)) return;
    const Factored& own = job.factored;
    u64 team = ((blockIdx.x - job.first_group) * THREADS + threadIdx.x) / TEAM, per_row = divided_up(job.cols, BLOCK);
    Run sums = {};
    if (team < own.height) {
        if (is_absent(job, team)) return;
        _Pragma("unroll 1") for (u64 block = 0; block < per_row; block++) add_squares(sums, job, terms, Place(team, block, job.cols));
        float sum = folded(sums);
        if (threadIdx.x % TEAM == 0) own.rows[team] = moved(own.rows[team], sum, job.cols, job.coefficients);
        return;
    }
    u64 strip = (team - own.height) / per_row, block = team - own.height - strip * per_row, first = strip * own.strip_height;
    if (first >= own.height) return;
    _Pragma("unroll 1") for (u64 row = first; row < first + own.strip_height && row < own.height; row++) {
        if (!is_absent(job, row)) add_squares(sums, job, terms, Place(row, block, job.cols));
    }
    Place place(strip, block, job.cols);
    store_floats(own.scratch, F32, place.start, place.count, sums);
}

// A group for each job. It moves the columns' means, and leaves the roots of their shares in the first strip's place.
KERNEL factored_columns(const Job* __restrict__ jobs) {
    const Job& job = jobs[blockIdx.x];
    if (is_shut(job)) return;
    const Factored& own = job.factored;
    __shared__ float totals[BLOCK];
    static_assert(THREADS == BLOCK, "a thread has one place of each block");
    float total = 0;
    for (u64 col = threadIdx.x; col < job.cols; col += BLOCK) {
        float sum = 0;
        for (u64 strip = 0; strip * own.strip_height < own.height; strip++) sum += own.scratch[strip * job.cols + col];
        own.columns[col] = moved(own.columns[col], sum, own.height, job.coefficients);
        total += own.columns[col];
    }
    totals[threadIdx.x] = total;
    for (u32 half = BLOCK / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) totals[threadIdx.x] += totals[threadIdx.x + half];
    }
    __syncthreads();
    float average = fmaxf(totals[0] / (float)job.cols, with_bits(0x00800000u));
    for (u64 col = threadIdx.x; col < job.cols; col += BLOCK) own.scratch[col] = sqrtf(own.columns[col] / average);
}
