// Tensors of F32, F16 or BF16, a run at a time.
#pragma once
#include "round.cuh"

// In the order of the Rust enum of this name.
enum Encoding : u64 { F64, F32, F16, BF16, SCALED_F16, SCALED_E4M3, POSITIVE_F16, POSITIVE_ROOT8 };

template <bool WHOLE = false> DEVICE Run load_floats(const void* values, u64 encoding, u64 start, int count) {
    Run x;
    if (encoding == F32) {
        auto stored = Stored<u32>::read<WHOLE>(values, start, count);
        EACH(i) x[i] = with_bits(stored.get(i));
    } else {
        auto stored = Stored<u16>::read<WHOLE>(values, start, count);
        EACH(i) x[i] = encoding == BF16 ? widen_bf16(stored.get(i)) : widen_half(stored.get(i));
    }
    return x;
}

// Rounds to nearest.
DEVICE void store_floats(void* values, u64 encoding, u64 start, int count, const Run& x) {
    if (encoding == F32) {
        Stored<u32> stored;
        EACH(i) stored.set(i, bits(x[i]));
        stored.write(values, start, count);
    } else {
        Stored<u16> stored;
        EACH(i) stored.set(i, encoding == BF16 ? bf16_nearest(x[i]) : half_nearest(x[i]));
        stored.write(values, start, count);
    }
}

// For kernels that give each row of a matrix to one warp.
struct Row {
    u64 index, width;

    DEVICE explicit Row(u64 width) : index(thread_index() / WARP), width(width) {}
    DEVICE Run load(const void* values, u64 encoding, u64 col) const {
        return load_floats(values, encoding, index * width + col, run_length(col, width));
    }
    DEVICE void store(void* values, u64 encoding, u64 col, const Run& x) const {
        store_floats(values, encoding, index * width + col, run_length(col, width), x);
    }
};

// This thread's runs of a row.
#define EACH_RUN(col, width) for (u64 col = threadIdx.x % WARP * RUN; col < (width); col += WARP * RUN)
