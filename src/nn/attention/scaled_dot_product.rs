use std::iter::repeat_n;
use std::sync::Arc;

use candle_core::{D, Device, Tensor};

use crate::autograd::graph;
use crate::backend::device::{apart, require_indexable};
use crate::backend::{AttentionCall, Heads, Reach};
use crate::error::{Error, Result};
use crate::nn::precision::widened;
use crate::nn::{attach_fused, ops_for, require_float, working_dtype};

/// `softmax(q k^T * scale + masks) v`. It is fused, and its memory is linear in the number of tokens.
///
/// `q` is `[batch, heads, queries, width]`, `k` is `[batch, kv_heads, keys, width]` and `v` is
/// `[batch, kv_heads, keys, value_width]`. Consecutive query heads share a key head when
/// `kv_heads` is smaller. A query that may see no key gives zeros.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// use msamp::nn::attention::ScaledDotProduct;
/// let q = Tensor::ones((1, 4, 3, 8), DType::F32, &Device::Cpu)?;
/// let kv = Tensor::ones((1, 2, 3, 8), DType::F32, &Device::Cpu)?;
/// let y = ScaledDotProduct::new().causal(true).forward(&q, &kv, &kv)?;
/// assert_eq!(y.dims(), [1, 4, 3, 8]);
/// # Ok::<(), msamp::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct ScaledDotProduct {
    scale: Option<f64>,
    causal: bool,
    pub(super) window: Option<usize>,
    lengths: Option<Arc<[usize]>>,
    tokens_first: bool,
    padding: Option<Tensor>,
    bias: Option<Tensor>,
    /// The position of the first query among the keys, if the last queries and keys do not meet.
    pub(super) first_query: Option<usize>,
    /// Squashes the scores to `cap * tanh(score / cap)`.
    pub(super) softcap: Option<f64>,
}

impl ScaledDotProduct {
    /// No mask, and a scale of `1 / sqrt(width)`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the factor on the dot products.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Hides later keys. The last query lines up with the last key, as a key-value cache needs.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Hides the keys that are `window` or more places from a query's own. With [`Self::causal`] a
    /// query sees `window` keys, its own among them, as under transformers' `sliding_window`.
    pub fn window(self, window: usize) -> Self {
        Self { window: Some(window), ..self }
    }

    /// Divides the tokens of each batch entry into sequences of these lengths, which attend only to
    /// themselves. They must add up to the number of queries, and of keys.
    pub fn lengths(self, lengths: &[usize]) -> Self {
        Self { lengths: Some(lengths.into()), ..self }
    }

    /// Takes and returns `[batch, tokens, heads, width]`, which saves transposing a projection.
    pub fn tokens_first(self, tokens_first: bool) -> Self {
        Self { tokens_first, ..self }
    }

    /// Hides the keys at which `mask`, of shape `[batch, keys]`, is zero.
    pub fn padding_mask(self, mask: &Tensor) -> Self {
        Self { padding: Some(mask.clone()), ..self }
    }

    /// Adds `bias`, which must broadcast to `[batch, heads, queries, keys]`, to the scores. A bias
    /// that is itself trained needs the whole score matrix, so the op is then not fused.
    pub fn bias(self, bias: &Tensor) -> Self {
        Self { bias: Some(bias.clone()), ..self }
    }

    pub(super) fn scale_for(&self, width: usize) -> f64 {
        self.scale.unwrap_or(1.0 / (width as f64).sqrt())
    }

    /// The attention output, laid out as `q` is.
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> candle_core::Result<Tensor> {
        let call = AttentionCall::new(self, [q, k, v])?;
        let trains_bias = call.bias.as_ref().is_some_and(graph::tracks);
        if self.softcap.is_none()
            && !trains_bias
            && let Some(op) = ops_for(&[q, k, v])?.attention(&call, [q, k, v])?
        {
            let dims = [&q.dims()[..3], &v.dims()[3..]].concat();
            return attach_fused("attention", &[q, k, v].map(Some), &dims, op);
        }
        apart(q.device(), || call.composed([q, k, v], self.softcap)).map(graph::finish)
    }
}

impl AttentionCall {
    pub(in crate::nn) fn new(options: &ScaledDotProduct, operands: [&Tensor; 3]) -> Result<Self> {
        let tokens_first = options.tokens_first;
        let heads_of = |x: &Tensor| -> Result<Heads> {
            require_float(x)?;
            let (batch, outer, inner, width) = x.dims4()?;
            let (heads, tokens) = if tokens_first { (inner, outer) } else { (outer, inner) };
            Ok(Heads { batch, heads, tokens, width, tokens_first })
        };
        let [q, k, v] = [heads_of(operands[0])?, heads_of(operands[1])?, heads_of(operands[2])?];
        let agree = (q.batch, q.width) == (k.batch, k.width)
            && (k.batch, k.heads, k.tokens) == (v.batch, v.heads, v.tokens)
            && q.heads.checked_rem(k.heads) == Some(0);
        if !agree {
            let found = format!("{:?}", operands.map(Tensor::shape));
            return Err(Error::WrongShape { name: "attention's q, k and v".to_owned(), found, expected: "they need one batch size, q and k one width, and k and v the same tokens and a number of heads that divides q's".to_owned() });
        }
        if options.window == Some(0) {
            return Err(Error::invalid("the attention window", 0, "at least 1"));
        }
        if let Some(lengths) = &options.lengths {
            require_total(lengths, q.tokens)?;
            require_total(lengths, k.tokens)?;
        }
        let dtype = working_dtype(operands[0]);
        let mut bias = match &options.bias {
            Some(bias) => {
                // A trained bias's gradient is a sum over what it is broadcast to.
                let bias = if graph::tracks(bias) { widened(bias)? } else { bias.clone() };
                Some(compact(&bias, [q.batch, q.heads, q.tokens, k.tokens])?.to_dtype(dtype)?)
            }
            None => None,
        };
        if let Some(mask) = &options.padding {
            if mask.dims() != [k.batch, k.tokens] {
                let expected = format!("[{}, {}]", k.batch, k.tokens);
                return Err(Error::shape("the padding mask", mask.dims(), expected));
            }
            let hidden = mask
                .ne(0.0)?
                .to_dtype(dtype)?
                .log()?
                .detach()
                .reshape((k.batch, 1, 1, k.tokens))?;
            bias = Some(bias.map_or(Ok(hidden.clone()), |bias| bias.broadcast_add(&hidden))?);
        }
        let offset = options
            .first_query
            .map_or(k.tokens as isize - q.tokens as isize, |first| first as isize);
        Ok(Self {
            shapes: [q, k, v],
            scale: options.scale_for(q.width),
            reach: Reach { offset, causal: options.causal, window: options.window },
            lengths: options.lengths.clone(),
            bias,
            may_round: false,
        })
    }

    /// 1 where a query sees a key, as `[queries, keys]`. `None` if all see all.
    fn visible(&self, device: &Device) -> candle_core::Result<Option<Tensor>> {
        let ([queries, keys, _], mut visible) = (self.shapes, None::<Tensor>);
        let mut restrict = |seen: Tensor| -> candle_core::Result<()> {
            visible = Some(visible.as_ref().map_or(Ok(seen.clone()), |known| known * &seen)?);
            Ok(())
        };
        let from =
            |first: i64| Tensor::arange(first, first + queries.tokens as i64, device)?.unsqueeze(1);
        let places = || Tensor::arange(0, keys.tokens as i64, device)?.unsqueeze(0);
        let [least, greatest] = self.reach.distances();
        if self.reach.causal || self.reach.window.is_some() {
            restrict(places()?.broadcast_le(&from(greatest)?)?)?;
        }
        if self.reach.window.is_some() {
            restrict(places()?.broadcast_ge(&from(least)?)?)?;
        }
        if let Some(lengths) = &self.lengths {
            let owners = lengths.iter().zip(0i64..).flat_map(|(&count, own)| repeat_n(own, count));
            let owners = Tensor::from_iter(owners, device)?;
            restrict(owners.unsqueeze(0)?.broadcast_eq(&owners.unsqueeze(1)?)?)?;
        }
        Ok(visible)
    }

    fn composed(
        &self,
        operands: [&Tensor; 3],
        softcap: Option<f64>,
    ) -> candle_core::Result<Tensor> {
        let [queries, _, values] = self.shapes;
        let (dtype, device) = (working_dtype(operands[0]), operands[0].device());
        if operands.iter().any(|x| x.elem_count() == 0) {
            let dims = [&operands[0].dims()[..3], &[values.width]].concat();
            return Tensor::zeros(dims, operands[0].dtype(), device);
        }
        let scores = queries.batch * queries.heads * queries.tokens * values.tokens;
        require_indexable(device, scores)?;
        let per_query_head = |index: usize| {
            let (x, shape) = (operands[index].to_dtype(dtype)?, self.shapes[index]);
            let x = if shape.tokens_first { x.transpose(1, 2)? } else { x };
            let grouped =
                (shape.batch, shape.heads, queries.heads / shape.heads, shape.tokens, shape.width);
            x.unsqueeze(2)?.expand(grouped)?.contiguous()?.flatten(1, 2)
        };
        let mut scores = (per_query_head(0)?.matmul(&per_query_head(1)?.t()?)? * self.scale)?;
        if let Some(cap) = softcap {
            scores = ((scores / cap)?.tanh()? * cap)?;
        }
        if let Some(bias) = &self.bias {
            scores = scores.broadcast_add(bias)?;
        }
        if let Some(visible) = self.visible(device)? {
            scores = scores.broadcast_add(&visible.to_dtype(dtype)?.log()?)?;
        }
        let shift = scores.detach().max_keepdim(D::Minus1)?.maximum(f64::from(f32::MIN))?;
        let powers = scores.broadcast_sub(&shift)?.exp()?;
        let sums = powers.sum_keepdim(D::Minus1)?;
        let sums = (&sums + sums.detach().eq(0.0)?.to_dtype(dtype)?)?;
        let y = powers.broadcast_div(&sums)?.matmul(&per_query_head(2)?)?;
        let y = if queries.tokens_first { y.transpose(1, 2)?.contiguous()? } else { y };
        y.to_dtype(operands[0].dtype())
    }
}

/// Fails unless `lengths` add up to `tokens`.
pub(crate) fn require_total(lengths: &[usize], tokens: usize) -> Result<()> {
    let total: u128 = lengths.iter().map(|&length| length as u128).sum();
    if total == tokens as u128 {
        return Ok(());
    }
    Err(Error::invalid(
        "the sum of the sequences' lengths",
        total,
        format!("{tokens}, the number of tokens"),
    ))
}

/// `bias` at rank 4 with every key present, and one entry along each other dimension that it is
/// broadcast over.
fn compact(bias: &Tensor, dims: [usize; 4]) -> Result<Tensor> {
    require_float(bias)?;
    let mut bias = bias.broadcast_as(&dims[..])?;
    for (dim, size) in dims.into_iter().enumerate().take(3) {
        if bias.stride()[dim] == 0 && size > 1 {
            bias = bias.narrow(dim, 0, 1)?;
        }
    }
    Ok(bias.contiguous()?)
}
