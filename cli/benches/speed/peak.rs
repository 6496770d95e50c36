//! The machine's f32 peak: independent FMA chains on every thread, touching no memory.

use std::hint::black_box;

use anyhow::Result;
use pulp::{Simd, WithSimd};
use serde_json::{Value, json};

const CHAINS: usize = 12;
const ROUNDS: usize = 50_000_000;

struct Chains;

impl WithSimd for Chains {
    /// The operations done.
    type Output = usize;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> usize {
        let factor = black_box(simd.splat_f32s(0.5));
        let mut chains = black_box([factor; CHAINS]);
        for _ in 0..ROUNDS {
            for chain in &mut chains {
                *chain = simd.mul_add_e_f32s(*chain, factor, factor);
            }
        }
        black_box(chains);
        2 * ROUNDS * CHAINS * size_of::<S::f32s>() / 4
    }
}

pub fn run() -> Result<Value> {
    let mut operations = 0;
    let seconds = crate::median_seconds(9, || {
        operations = rayon::broadcast(|_| pulp::Arch::new().dispatch(Chains)).into_iter().sum();
        Ok(())
    })?;
    Ok(json!({ "gflops": operations as f64 / seconds / 1e9 }))
}
