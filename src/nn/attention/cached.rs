//! Attention of new tokens over the keys and values of a cache.

use candle_core::{Result, Tensor};

use super::ScaledDotProduct;
use crate::backend::CachedKeys;
use crate::nn::ops_for;

impl ScaledDotProduct {
    /// `q` is `[1, tokens, heads, width]`: the last tokens of the one cache, or the last token of each.
    pub(crate) fn over_caches(&self, q: &Tensor, caches: &[CachedKeys]) -> Result<Tensor> {
        let (_, tokens, _, width) = q.dims4()?;
        let count = tokens / caches.len();
        let in_reach = |CachedKeys { both, tokens }: &CachedKeys| {
            let reach = self.window.map_or(usize::MAX, |window| window.saturating_add(count - 1));
            CachedKeys { both: both.clone(), tokens: tokens.end.saturating_sub(reach)..tokens.end }
        };
        let caches: Vec<_> = caches.iter().map(in_reach).collect();
        if count == 1
            && let Some(y) = ops_for(&[q])?.cached_attention(q, &caches, self.scale_for(width))?
        {
            return Ok(y);
        }
        let of_cache = |(index, CachedKeys { both, tokens }): (usize, &CachedKeys)| {
            let seen = both.narrow(1, tokens.start, tokens.len())?;
            self.forward(
                &q.narrow(1, index * count, count)?,
                &seen.narrow(0, 0, 1)?,
                &seen.narrow(0, 1, 1)?,
            )
        };
        Tensor::cat(&caches.iter().enumerate().map(of_cache).collect::<Result<Vec<_>>>()?, 1)
    }
}
