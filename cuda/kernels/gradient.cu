// Encoding, summing and measuring gradients.
#include "jobs.cuh"

// A copy in another encoding, a team to a block. Gradients and plain floats round to nearest, and
// the other encodings with the noise of `key`.
KERNEL transcode(void* values, float* scales, u64 encoding, u64 rows, u64 cols,
                 void* out, float* out_scales, u64 out_encoding, u64 key) {
    u64 block = thread_index() / TEAM, per_row = divided_up(cols, BLOCK), row = block / per_row;
    if (row >= rows) return;
    Place place(row, block - row * per_row, cols);
    Array target = {out, out_scales, out_encoding};
    Run x = load({values, scales, encoding}, place);
    if (out_encoding == SCALED_E4M3) {
        Scale scale = Scale::fitting(largest_in_block(x), E4M3::MAX);
        EACH(i) x[i] *= scale.encode;
        E4M3::nearest(x).write(out, place.start, place.count);
        store_scale(target, place, scale.decode);
    } else if (out_encoding == F16 || out_encoding == BF16) {
        store_floats(out, out_encoding, place.start, place.count, x);
    } else {
        store(target, place, x, key);
    }
}

// Stores each job's gradient in its target, which may be one of its terms.
KERNEL sum_gradients(const Job* __restrict__ jobs, u64 count, const Array* __restrict__ terms) {
    const Job& job = job_of_group(jobs, count);
    each_place(job, [&](const Place& place) { store(job.target, place, load_gradient(job, terms, place), job.noise); });
}

// One sum for each group. It is not finite if a value is not, or is too large to square in f32.
KERNEL sum_squares(const Job* __restrict__ jobs, u64 count, const Array* __restrict__ terms, double* of_group) {
    const Job& job = job_of_group(jobs, count);
    double total = 0;
    each_place(job, [&](const Place& place) {
        Run g = load_gradient(job, terms, place);
        float squares = 0;
        EACH(i) squares = fmaf(g[i], g[i], squares);
        total += squares;
    });
    total = across_group(total, Add());
    if (threadIdx.x == 0) of_group[blockIdx.x] = total;
}

// Adds those up in a fixed order, a group to a job.
KERNEL sum_groups(const Job* __restrict__ jobs, const double* of_group, double* of_job) {
    const Job& job = jobs[blockIdx.x];
    double total = 0;
    for (u64 group = threadIdx.x; group < job.groups; group += THREADS) total += of_group[job.first_group + group];
    total = across_group(total, Add());
    if (threadIdx.x == 0) of_job[blockIdx.x] = total;
}

// Shuts the gate of later updates if one of `count` norms is not finite.
KERNEL shut_gate(const double* norms, u64 count, u32* gate) {
    u64 at = thread_index();
    if (at < count && !(norms[at] < (double)infinity())) atomicMax(gate, 1u);
}
