// cuBLASLt for our FP8 products, refusing what the real one refuses, and cuBLAS for candle's.
#include <cublasLt.h>
#include <cublas_api.h>
#include <cuda_fp8.h>
#include <curand.h>

#include <cstring>
#include <iostream>
#include <vector>

#include "stand_in.h"

namespace {

// Column-major.
struct Layout {
    cudaDataType type;
    size_t rows, cols, leading;

    bool is_fp8() const { return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2; }
    size_t width() const { return is_fp8() ? 1 : type == CUDA_R_32F ? 4 : type == CUDA_R_64F ? 8 : 2; }
    size_t bytes() const { return rows && cols ? ((cols - 1) * leading + rows) * width() : 0; }
};

struct Description {
    int32_t transpose_a = 0, transpose_b = 0;
    const float* scales[2] = {};
};

double read(const void* values, cudaDataType type, size_t at) {
    switch (type) {
        case CUDA_R_8F_E4M3: return (float)((const __nv_fp8_e4m3*)values)[at];
        case CUDA_R_8F_E5M2: return (float)((const __nv_fp8_e5m2*)values)[at];
        case CUDA_R_16F: return (float)((const __half*)values)[at];
        case CUDA_R_16BF: return (float)((const __nv_bfloat16*)values)[at];
        case CUDA_R_32F: return ((const float*)values)[at];
        case CUDA_R_64F: return ((const double*)values)[at];
        default: fail("a matrix has an unknown type");
    }
}

void write(void* values, cudaDataType type, size_t at, double x) {
    if (type == CUDA_R_16F) ((__half*)values)[at] = (float)x;
    else if (type == CUDA_R_16BF) ((__nv_bfloat16*)values)[at] = (float)x;
    else if (type == CUDA_R_32F) ((float*)values)[at] = x;
    else ((double*)values)[at] = x;
}

// The matrix, with each line that is summed over made contiguous.
std::vector<double> lines(const void* values, const Layout& layout, bool sums_over_rows) {
    require_buffer(values, layout.bytes(), "an operand of a GEMM");
    std::vector<double> all(layout.rows * layout.cols);
    for (size_t col = 0; col < layout.cols; col++)
        for (size_t row = 0; row < layout.rows; row++)
            all[sums_over_rows ? col * layout.rows + row : row * layout.cols + col] = read(values, layout.type, col * layout.leading + row);
    return all;
}

void multiply(const Description& how, double alpha, const void* a, const Layout& a_layout, const void* b,
              const Layout& b_layout, double beta, void* d, const Layout& d_layout) {
    if (beta != 0) fail("a GEMM adds to its result");
    auto left = lines(a, a_layout, how.transpose_a), right = lines(b, b_layout, !how.transpose_b);
    require_buffer(d, d_layout.bytes(), "the result of a GEMM");
    size_t depth = how.transpose_a ? a_layout.rows : a_layout.cols;
    for (size_t col = 0; col < d_layout.cols; col++) {
        for (size_t row = 0; row < d_layout.rows; row++) {
            double sum = 0;
            for (size_t at = 0; at < depth; at++) sum += left[row * depth + at] * right[col * depth + at];
            write(d, d_layout.type, col * d_layout.leading + row, alpha * sum);
        }
    }
}

// Why cuBLASLt would refuse this product, or null.
const char* objection(const Description& how, const Layout& a, const Layout& b, const Layout& c, const Layout& d) {
    size_t m = how.transpose_a ? a.cols : a.rows, k = how.transpose_a ? a.rows : a.cols;
    size_t n = how.transpose_b ? b.rows : b.cols, b_k = how.transpose_b ? b.cols : b.rows;
    if (!m || !n || !k || k != b_k || d.rows != m || d.cols != n || c.rows != m || c.cols != n) return "the shapes do not agree";
    if (a.leading < a.rows || b.leading < b.rows || d.leading < d.rows) return "a leading dimension is too small";
    if (c.type != d.type || d.is_fp8() || d.type == CUDA_R_64F) return "the result has a type that is not supported";
    if (!a.is_fp8() && !b.is_fp8()) {
        if (a.type != b.type || (d.type != a.type && d.type != CUDA_R_32F)) return "these types do not go together";
        return how.scales[0] || how.scales[1] ? "scales are only for FP8" : nullptr;
    }
    if (architecture() < 89) return "FP8 needs sm_89";
    if (!a.is_fp8() || !b.is_fp8() || (a.type == CUDA_R_8F_E5M2 && b.type == CUDA_R_8F_E5M2)) return "these FP8 types do not go together";
    if (!how.transpose_a || how.transpose_b) return "FP8 needs the TN layout";
    if (k % 16 || m % 16 || a.leading % 16 || b.leading % 16 || d.leading * d.width() % 16) return "a dimension is not a multiple of 16";
    return (uintptr_t)how.scales[0] % 16 || (uintptr_t)how.scales[1] % 16 ? "a scale is misaligned" : nullptr;
}

cublasStatus_t refuse(const char* reason) {
    std::cerr << "stand-in: cuBLASLt refuses: " << reason << std::endl;
    return CUBLAS_STATUS_NOT_SUPPORTED;
}

constexpr size_t WORKSPACE = 4096;
char handle;

}  // namespace

#define DOES(...) { __VA_ARGS__; return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* out) DOES(*out = (cublasLtHandle_t)&handle)
cublasStatus_t cublasLtDestroy(cublasLtHandle_t) DOES()
cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* out, cudaDataType type, uint64_t rows, uint64_t cols, int64_t leading)
    DOES(*out = (cublasLtMatrixLayout_t) new Layout{type, rows, cols, (size_t)leading})
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) DOES(delete (Layout*)layout)
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t description) DOES(delete (Description*)description)
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* out) DOES(*out = (cublasLtMatmulPreference_t) new uint64_t())
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) DOES(delete (uint64_t*)preference)

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* out, cublasComputeType_t compute, cudaDataType_t scale) {
    if (compute != CUBLAS_COMPUTE_32F || scale != CUDA_R_32F) return refuse("sums and scales must be F32");
    DOES(*out = (cublasLtMatmulDesc_t) new Description)
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t description, cublasLtMatmulDescAttributes_t attribute, const void* value, size_t size) {
    auto set = [&](auto& field) {
        if (size != sizeof field) return refuse("an attribute has the wrong size");
        DOES(memcpy(&field, value, size))
    };
    Description& how = *(Description*)description;
    switch (attribute) {
        case CUBLASLT_MATMUL_DESC_TRANSA: return set(how.transpose_a);
        case CUBLASLT_MATMUL_DESC_TRANSB: return set(how.transpose_b);
        case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER: return set(how.scales[0]);
        case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER: return set(how.scales[1]);
        default: return refuse("the stand-in does not know this attribute");
    }
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute, const void* value, size_t size) {
    if (attribute != CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES || size != 8) return refuse("the stand-in does not know this preference");
    DOES(memcpy(preference, value, size))
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t description, cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d, cublasLtMatmulPreference_t preference, int,
                                              cublasLtMatmulHeuristicResult_t* results, int* count) {
    trace("plan");
    if (auto reason = objection(*(Description*)description, *(Layout*)a, *(Layout*)b, *(Layout*)c, *(Layout*)d)) return refuse(reason);
    DOES(*results = {}, results->workspaceSize = WORKSPACE, *count = *(uint64_t*)preference >= WORKSPACE)
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t description, const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta, const void*, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t*, void* workspace, size_t workspace_size, cudaStream_t stream) {
    std::lock_guard guard(device_lock);
    const Description& how = *(Description*)description;
    if (auto reason = objection(how, *(Layout*)a_layout, *(Layout*)b_layout, *(Layout*)c_layout, *(Layout*)d_layout)) return refuse(reason);
    if (((uintptr_t)a | (uintptr_t)b | (uintptr_t)d | (uintptr_t)workspace) % 256) return refuse("the heuristic assumed 256-byte alignment");
    if (workspace_size < WORKSPACE) return refuse("the workspace is too small");
    if (stream != cudaStreamPerThread) fail("a GEMM is not on candle's stream");
    require_buffer(workspace, workspace_size, "the workspace");
    double factor = *(const float*)alpha;
    for (const float* scale : how.scales) {
        if (scale) require_buffer(scale, sizeof *scale, "a scale"), factor *= *scale;
    }
    trace(((Layout*)a_layout)->is_fp8() ? "gemm fp8" : "gemm widened");
    DOES(multiply(how, factor, a, *(Layout*)a_layout, b, *(Layout*)b_layout, *(const float*)beta, d, *(Layout*)d_layout))
}

cublasStatus_t cublasCreate_v2(cublasHandle_t* out) DOES(*out = (cublasHandle_t)&handle)
cublasStatus_t cublasDestroy_v2(cublasHandle_t) DOES()
cublasStatus_t cublasSetStream_v2(cublasHandle_t, cudaStream_t) DOES()

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t, cublasOperation_t turn_a, cublasOperation_t turn_b, int m, int n, int k, const void* alpha,
                                          const void* a, cudaDataType a_type, int a_leading, long long a_stride, const void* b, cudaDataType b_type,
                                          int b_leading, long long b_stride, const void* beta, void* d, cudaDataType d_type, int d_leading,
                                          long long d_stride, int batches, cublasComputeType_t compute, cublasGemmAlgo_t) {
    std::lock_guard guard(device_lock);
    auto layout = [](cudaDataType type, size_t rows, size_t cols, size_t leading, bool turned) {
        return turned ? Layout{type, cols, rows, leading} : Layout{type, rows, cols, leading};
    };
    Layout left = layout(a_type, m, k, a_leading, turn_a), right = layout(b_type, k, n, b_leading, turn_b), out = layout(d_type, m, n, d_leading, false);
    cudaDataType scalar = compute == CUBLAS_COMPUTE_16F ? CUDA_R_16F : compute == CUBLAS_COMPUTE_64F ? CUDA_R_64F : CUDA_R_32F;
    for (int batch = 0; batch < batches; batch++) {
        multiply({turn_a, turn_b}, read(alpha, scalar, 0), (const char*)a + batch * a_stride * left.width(), left,
                 (const char*)b + batch * b_stride * right.width(), right, read(beta, scalar, 0), (char*)d + batch * d_stride * out.width(), out);
    }
    DOES()
}

// candle makes a generator for every device. The tests draw nothing from it.
curandStatus_t curandCreateGenerator(curandGenerator_t* out, curandRngType_t) { return *out = (curandGenerator_t)&handle, CURAND_STATUS_SUCCESS; }
curandStatus_t curandDestroyGenerator(curandGenerator_t) { return CURAND_STATUS_SUCCESS; }
curandStatus_t curandSetStream(curandGenerator_t, cudaStream_t) { return CURAND_STATUS_SUCCESS; }
curandStatus_t curandSetPseudoRandomGeneratorSeed(curandGenerator_t, unsigned long long) { return CURAND_STATUS_SUCCESS; }
