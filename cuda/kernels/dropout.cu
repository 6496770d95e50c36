// Dropout with the masks of src/kernels/dropout.rs. A thread takes a run.
#include "floats.cuh"

// Each `span` values draw from one sequence of `key`.
KERNEL drop_out(const void* x, u64 encoding, u64 count, u64 key, u64 span, float drop_p, void* y) {
    u64 start = thread_index() * RUN, offset = start % span;
    Noise noise = Noise::of(key, start - offset);
    noise.stride |= 1;
    Run run = load_floats(x, encoding, start, run_length(start, count));
    EACH(i) {
        u32 mixed = noise.at((u32)offset + i);
        mixed = (mixed ^ mixed >> 16) * 0x85EBCA6Bu;
        mixed = (mixed ^ mixed >> 13) * 0xC2B2AE35u;
        run[i] *= (float)(mixed >> 8) < drop_p * (1 << 24) ? 0 : 1 / (1 - drop_p);
    }
    store_floats(y, encoding, start, run_length(start, count), run);
}
