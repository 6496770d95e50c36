//! AVX-512 with VNNI, which only the GEMM micro-kernels use.

/// Proof that the processor has AVX-512F and VNNI: only [`Avx512::detect`] makes one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}
