// Casting matrices to FP8 under one scale, or one for each row or column. Codes are padded with zeros
// to multiples of 16 rows and columns, as cuBLASLt needs.
#include "floats.cuh"

constexpr int TILE = 64;

// Raises `largest`, which starts at zero, to the bits of the largest magnitude. Any grid will do.
KERNEL find_largest(const void* values, u64 encoding, u64 count, u32* largest) {
    u32 own = 0;
    for (u64 start = thread_index() * RUN; start < count; start += (u64)gridDim.x * THREADS * RUN) {
        Run x = load_floats(values, encoding, start, run_length(start, count));
        EACH(i) own = larger(own, magnitude(x[i]));
    }
    own = across_group(own, Max());
    if (threadIdx.x == 0) atomicMax(largest, own);
}

// The same for each row. A warp takes one.
KERNEL find_largest_of_rows(const void* values, u64 encoding, u64 rows, u64 cols, u32* largest) {
    Row row(cols);
    if (row.index >= rows) return;
    u32 own = 0;
    EACH_RUN(col, cols) {
        Run x = row.load(values, encoding, col);
        EACH(i) own = larger(own, magnitude(x[i]));
    }
    own = across<WARP>(own, Max());
    if (threadIdx.x % WARP == 0) largest[row.index] = own;
}

// The same for each column. A thread takes a run of columns in a strip of rows.
KERNEL find_largest_of_columns(const void* values, u64 encoding, u64 rows, u64 cols, u64 strip, u32* largest) {
    u64 runs = divided_up(cols, RUN), top = thread_index() / runs * strip, col = thread_index() % runs * RUN;
    if (top >= rows) return;
    int count = run_length(col, cols);
    u32 own[RUN] = {};
    for (u64 row = top; row < rows && row < top + strip; row++) {
        Run x = load_floats(values, encoding, row * cols + col, count);
        EACH(i) own[i] = larger(own[i], magnitude(x[i]));
    }
    EACH(i) if (i < count) atomicMax(largest + col + i, own[i]);
}

DEVICE Scale fitting(u32 largest, u64 is_e5m2) { return Scale::fitting(with_bits(largest), is_e5m2 ? E5M2::MAX : E4M3::MAX); }

// The factors of rows or columns. One of zeros decodes by zero, as on the CPU.
KERNEL fit_scales(const u32* largest, u64 count, u64 is_e5m2, float* encode, float* decode) {
    u64 at = thread_index();
    if (at >= count) return;
    Scale scale = fitting(largest[at], is_e5m2);
    encode[at] = scale.encode, decode[at] = largest[at] ? scale.decode : 0;
}

// A group's tile of the padded matrix, and this thread's run in it.
struct Tile {
    u64 rows, cols, top, left, row, col;

    DEVICE Tile(u64 true_rows, u64 true_cols) : rows(divided_up(true_rows, RUN) * RUN), cols(divided_up(true_cols, RUN) * RUN) {
        u64 per_row = divided_up(cols, TILE);
        top = blockIdx.x / per_row * TILE, left = blockIdx.x % per_row * TILE;
        row = top + own_line(), col = left + own_offset();
    }
    static DEVICE int own_line() { return threadIdx.x / (TILE / RUN); }
    static DEVICE int own_offset() { return threadIdx.x % (TILE / RUN) * RUN; }
    DEVICE int count() const { return row < rows ? run_length(col, cols) : 0; }

    // The whole group must call.
    DEVICE void write_transposed(const Stored<u8>& codes, u8* transposed) const {
        // The spare word spreads a column over the memory banks.
        __shared__ u32 words[TILE][TILE / 4 + 1];
        UNROLLED(word, RUN / 4) words[own_line()][own_offset() / 4 + word] = codes.words[word];
        __syncthreads();
        Stored<u8> column;
        EACH(i) column.set(i, ((const u8*)words[own_offset() + i])[own_line()]);
        u64 line = left + own_line(), offset = top + own_offset();
        column.write<true>(transposed, line * rows + offset, line < cols ? run_length(offset, rows) : 0);
    }
};

// Stores `x * encode`. `codes`, `transposed` and `health` may be null. `health` starts at zero, and gets
// the number of values flushed to zero at [1], and the number at the largest code at [2].
DEVICE void write_cast(const Tile& tile, const Run& x, const Run& encode, u64 is_e5m2, u8* codes, u8* transposed, u64* health) {
    Stored<u8> run;
    if (is_e5m2) {
        EACH(i) run.set(i, E5M2::nearest(x[i] * encode[i]));
    } else {
        EACH(i) run.set(i, E4M3::nearest(x[i] * encode[i]));
    }
    if (codes) run.write<true>(codes, tile.row * tile.cols + tile.col, tile.count());
    if (transposed) tile.write_transposed(run, transposed);
    if (health) {
        u32 flushed = 0, saturated = 0, max_code = is_e5m2 ? E5M2::MAX_CODE : E4M3::MAX_CODE;
        EACH(i) {
            flushed += (run.get(i) & 0x7F) == 0 && x[i] != 0;
            saturated += (run.get(i) & 0x7F) == max_code && x[i] != 0;
        }
        flushed = across<WARP>(flushed, Add()), saturated = across<WARP>(saturated, Add());
        if (threadIdx.x % WARP == 0) atomicAdd(health + 1, (u64)flushed), atomicAdd(health + 2, (u64)saturated);
    }
}

// Under one scale. `health[0]` gets the bits of the maximum.
KERNEL cast_to_fp8(const void* values, u64 encoding, u64 rows, u64 cols, const u32* largest, u64 is_e5m2,
                   u8* codes, u8* transposed, float* decode, u64* health) {
    Tile tile(rows, cols);
    Run x = load_floats(values, encoding, tile.row * cols + tile.col, tile.row < rows ? run_length(tile.col, cols) : 0);
    Scale scale = fitting(*largest, is_e5m2);
    Run encode;
    EACH(i) encode[i] = scale.encode;
    write_cast(tile, x, encode, is_e5m2, codes, transposed, health);
    if (thread_index() == 0) *decode = scale.decode;
    if (thread_index() == 0 && health) health[0] = *largest;
}

// The same under a factor for each row, or for each column.
KERNEL cast_lines_to_fp8(const void* values, u64 encoding, u64 rows, u64 cols, const float* factors, u64 by_columns,
                         u64 is_e5m2, u8* codes, u8* transposed, u64* health) {
    Tile tile(rows, cols);
    int count = tile.row < rows ? run_length(tile.col, cols) : 0;
    Run x = load_floats(values, encoding, tile.row * cols + tile.col, count), encode;
    if (by_columns) encode = load_floats(factors, F32, tile.col, count);
    else EACH(i) encode[i] = i < count ? factors[tile.row] : 0;
    write_cast(tile, x, encode, is_e5m2, codes, transposed, health);
    if (health) {
        u32 own = 0;
        EACH(i) own = larger(own, magnitude(x[i]));
        own = across<WARP>(own, Max());
        if (threadIdx.x % WARP == 0) atomicMax(health, (u64)own);
    }
}

KERNEL transpose_codes(const u8* codes, u64 rows, u64 cols, u8* transposed) {
    Tile tile(rows, cols);
    tile.write_transposed(Stored<u8>::read<true>(codes, tile.row * tile.cols + tile.col, tile.count()), transposed);
}

// F16 holds both formats exactly. A thread takes a run.
KERNEL widen_codes(const u8* codes, u64 count, u64 is_e5m2, u16* halves) {
    u64 start = thread_index() * RUN;
    auto run = Stored<u8>::read<true>(codes, start, run_length(start, count));
    Run x;
    EACH(i) x[i] = is_e5m2 ? E5M2::decode(run.get(i)) : E4M3::decode(run.get(i)) * E4M3::HALF_FACTOR;
    store_floats(halves, F16, start, run_length(start, count), x);
}
