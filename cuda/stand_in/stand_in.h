// A stand-in for the CUDA driver, cuBLAS, cuBLASLt and NCCL, for tests only. It runs kernel sources
// that were compiled for the host, and aborts at the first thing that a GPU would not forgive.
#pragma once
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>

[[noreturn]] void fail(const std::string& message);

// Appends a line to the calling thread's file in $STAND_IN_TRACE, where the tests count events.
void trace(const std::string& event);

// $STAND_IN_ARCH, or 90.
int architecture();

// Held during every call that touches device memory.
extern std::mutex device_lock;

void* allocate(size_t size);
void release(void* start);
size_t allocated_bytes();
// Fails unless the range lies in one live buffer of this thread. candle's stream is per thread, so
// another thread's work would be unordered with it.
void require_buffer(const void* start, size_t size, const std::string& what);

struct Kernel {
    // A letter for each parameter: p for a pointer, u for a 64-bit integer, f for a float, ? for others.
    const char* kinds;
    const uint8_t* sizes;
    void (*call)();
};

// The launch in progress. Each argument is in the low bytes of its word.
extern uint64_t arguments[64];
extern std::string running_kernel;
void register_kernel(const char* name, Kernel kernel);

struct Index {
    unsigned x, y, z;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

void run_grid(void (*call)());
void wait_for_group();
// Waits for the lanes of `mask`, and returns the value that each brought.
const uint64_t* meet_in_warp(uint32_t mask, uint64_t value);
