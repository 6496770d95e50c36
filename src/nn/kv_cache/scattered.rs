use std::ops::{Deref, DerefMut};

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::kv_cache::{self as theirs, IndicesAndMask};

use crate::autograd::graph::refuse_backward;

/// As [`candle_nn::kv_cache::ScatteredKvCache`]. It serves inference: backward is an error.
#[derive(Clone, Debug)]
pub struct ScatteredKvCache([Tensor; 2], theirs::ScatteredKvCache);

impl ScatteredKvCache {
    /// Adds tokens, and returns the keys and values to attend to.
    pub fn append(
        &mut self,
        k: &Tensor,
        v: &Tensor,
        iam: &IndicesAndMask,
    ) -> Result<(Tensor, Tensor)> {
        let guard = |new: &Tensor, cached: Tensor| {
            refuse_backward("ScatteredKvCache", "train without it", &[new], cached)
        };
        let (keys, values) = self.1.append(k, v, iam)?;
        self.0 = [guard(k, self.1.k().clone())?, guard(v, self.1.v().clone())?];
        Ok((guard(k, keys)?, guard(v, values)?))
    }

    /// The keys.
    pub fn k(&self) -> &Tensor {
        &self.0[0]
    }

    /// The values.
    pub fn v(&self) -> &Tensor {
        &self.0[1]
    }
}

/// As [`candle_nn::kv_cache::ScatteredCacheBuilder`].
#[derive(Clone, Debug)]
pub struct ScatteredCacheBuilder(theirs::ScatteredCacheBuilder);

impl ScatteredCacheBuilder {
    /// A builder for `batch_size` sequences of at most `context` tokens.
    pub fn new(batch_size: usize, context: usize, dtype: DType, device: &Device) -> Result<Self> {
        theirs::ScatteredCacheBuilder::new(batch_size, context, dtype, device).map(Self)
    }

    /// An empty cache.
    pub fn make_cache(&self, num_heads: usize, head_dim: usize) -> Result<ScatteredKvCache> {
        let cache = self.0.make_cache(num_heads, head_dim)?;
        Ok(ScatteredKvCache([cache.k().clone(), cache.v().clone()], cache))
    }
}

impl Deref for ScatteredCacheBuilder {
    type Target = theirs::ScatteredCacheBuilder;
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for ScatteredCacheBuilder {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
