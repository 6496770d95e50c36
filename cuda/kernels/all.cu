// The one module that build.rs compiles. src/backend/cuda launches its kernels, 256 threads to a
// group. Every argument is a pointer, a u64 or a float.
#include "adam.cu"
#include "cast.cu"
#include "dropout.cu"
#include "gradient.cu"
#include "norm.cu"
#include "product.cu"
#include "rope.cu"
#include "softmax.cu"
#include "sparse.cu"
