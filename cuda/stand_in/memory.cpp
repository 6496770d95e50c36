// Device memory: one arena in which nothing is reused, and a shadow byte for each of its bytes.
#include <sys/mman.h>

#include <cstring>
#include <unordered_map>

#include "stand_in.h"

namespace {

constexpr size_t ARENA = size_t(1) << 36, ALIGNMENT = 256, PAGE = 4096;

uint8_t* reserve() {
    void* start = mmap(nullptr, ARENA, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) fail("cannot reserve the arena");
    return (uint8_t*)start;
}

// A shadow byte is zero, or the number of the thread whose buffer it is.
uint8_t *const arena = reserve(), *const shadow = reserve();
auto& sizes = *new std::unordered_map<void*, size_t>;
size_t used = ALIGNMENT, live = 0;
unsigned threads_seen = 0;
__attribute__((tls_model("initial-exec"))) thread_local uint8_t own_number = 0;

bool is_own(const void* start, size_t size) {
    size_t offset = (const uint8_t*)start - arena;
    return own_number && offset < ARENA - size && shadow[offset] == own_number && shadow[offset + size - 1] == own_number;
}

void zero(uint8_t* start, size_t size) {
    memset(start, 0, size);
    uintptr_t first = ((uintptr_t)start + PAGE - 1) / PAGE * PAGE, end = ((uintptr_t)start + size) / PAGE * PAGE;
    if (end > first) madvise((void*)first, end - first, MADV_DONTNEED);
}

}  // namespace

std::mutex device_lock;

void* allocate(size_t size) {
    if (size == 0) return nullptr;
    if (size > ARENA - used - 2 * ALIGNMENT) fail("the arena is used up");
    if (!own_number) own_number = 1 + threads_seen++ % 255;
    uint8_t* start = arena + used;
    // NaN in every float format, so that a value which was never written shows in the results.
    memset(start, 0xFF, size);
    memset(shadow + used, own_number, size);
    used += (size + 2 * ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT, live += size;
    sizes[start] = size;
    return start;
}

void release(void* start) {
    if (!start) return;
    auto found = sizes.find(start);
    if (found == sizes.end()) fail("a free of something that is not a buffer");
    require_buffer(start, found->second, "a free");
    zero(shadow + ((uint8_t*)start - arena), found->second);
    zero((uint8_t*)start, found->second);
    live -= found->second;
    sizes.erase(found);
}

size_t allocated_bytes() { return live; }

void require_buffer(const void* start, size_t size, const std::string& what) {
    if (size && (!is_own(start, size) || memchr(shadow + ((const uint8_t*)start - arena), 0, size))) {
        fail(what + " is out of bounds, freed, or another thread's");
    }
}

// Our kernels are compiled with a call to one of these before every load and store. This library's
// own image holds their stacks and shared memory.
extern "C" {
extern char __ehdr_start[] __attribute__((visibility("hidden"))), _end[] __attribute__((visibility("hidden")));

void __asan_loadN_noabort(char* start, size_t size) {
    if ((start < __ehdr_start || start >= _end) && !is_own(start, size)) fail(running_kernel + ": an access is out of bounds");
}
void __asan_storeN_noabort(char* start, size_t size) { __asan_loadN_noabort(start, size); }

#define ACCESSES_OF(size)                                                                 \
    void __asan_load##size##_noabort(char* start) { __asan_loadN_noabort(start, size); } \
    void __asan_store##size##_noabort(char* start) { __asan_loadN_noabort(start, size); }
ACCESSES_OF(1) ACCESSES_OF(2) ACCESSES_OF(4) ACCESSES_OF(8) ACCESSES_OF(16)

void __ubsan_handle_type_mismatch_v1(void*, void*) { fail(running_kernel + ": an access is misaligned"); }
void __asan_handle_no_return() {}
}
