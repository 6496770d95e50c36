//! Attention in int16, and over a cache, against the f32 kernel that the integration tests check.

use super::{normal, on_threads, relative_error, widened};
use crate::kernels::attention::cached::CachedAttention;
use crate::kernels::attention::{Attention, Heads, Reach, multiplies_pairs};
use crate::kernels::cast::Elements;
use crate::kernels::floats::{Floats, Width};
use crate::kernels::simd::Isa;

/// The output, and the gradients of the queries, keys and values.
fn results(
    isa: Isa,
    [q, k, v, dy]: &[Vec<f32>; 4],
    shape: Heads,
    reach: Reach,
    may_round: bool,
) -> Vec<Vec<f32>> {
    let shared = Heads { heads: shape.heads / 2, ..shape };
    let [q, k, v] =
        [(q, shape), (k, shared), (v, shared)].map(|(x, shape)| (Elements::F32(x), shape));
    let scale = 2.0 / (shape.width as f32).sqrt();
    let attention = Attention { isa, q, k, v, scale, reach, lengths: None, bias: None, may_round };
    let gradients = attention.backward(Elements::F32(dy), Width::F32);
    [attention.forward(Width::F32)].into_iter().chain(gradients).map(Floats::into_f32).collect()
}

fn operands(shape: Heads) -> [Vec<f32>; 4] {
    let len = shape.tokens * shape.heads * shape.width;
    [normal(1, len), normal(2, len / 2), normal(3, len / 2), normal(4, len)]
}

#[test]
fn int16_products_stay_far_closer_to_f32_than_bf16_would() {
    let cases =
        [(1, 8, None), (17, 20, None), (130, 64, None), (150, 128, Some(70)), (530, 16, Some(200))];
    for (case, (tokens, width, window)) in cases.into_iter().enumerate() {
        let shape = Heads { batch: 1, heads: 2, tokens, width, tokens_first: case % 2 == 0 };
        let (reach, mut operands) =
            (Reach { offset: 0, causal: case != 1, window }, operands(shape));
        // Gradients are small, and the first token's value is large.
        operands[3].iter_mut().for_each(|x| *x *= 1e-9);
        operands[2][..width].iter_mut().for_each(|x| *x *= 10.0);
        for isa in Isa::available().into_iter().filter(|&isa| multiplies_pairs(isa)) {
            let found = on_threads(1, || results(isa, &operands, shape, reach, true));
            assert!(found == on_threads(3, || results(isa, &operands, shape, reach, true)));
            let expected = results(isa, &operands, shape, reach, false);
            // With one token, the gradients of the query and the key are zero.
            for index in (0..4).filter(|index| tokens > 1 || index % 3 == 0) {
                let error = relative_error(&found[index], &widened(&expected[index]));
                assert!((1e-7..5e-4).contains(&error), "{error} in result {index} of case {case}");
            }
        }
    }
}

#[test]
fn what_is_not_finite_reaches_the_results_of_int16_products() {
    let shape = Heads { batch: 1, heads: 2, tokens: 20, width: 16, tokens_first: true };
    for (operand, value) in
        (0..4).flat_map(|operand| [(operand, f32::NAN), (operand, f32::INFINITY)])
    {
        let mut operands = operands(shape);
        operands[operand][3] = value;
        for isa in Isa::available() {
            let found = results(isa, &operands, shape, Reach::default(), true);
            let is_spoilt = |index: usize| found[index].iter().any(|x| !x.is_finite());
            assert!(
                is_spoilt(1) && (operand == 3 || is_spoilt(0)),
                "{value} in {operand} on {isa:?}"
            );
        }
    }
}

#[test]
fn a_token_over_a_cache_gets_the_last_row_of_causal_attention_whatever_its_neighbours() {
    for width in [6, 16] {
        let shapes = [1, 9, 256, 257, 520].map(|tokens| Heads {
            batch: 1,
            heads: 4,
            tokens,
            width,
            tokens_first: true,
        });
        let (all, token) = (shapes.map(operands), 4 * width);
        let last = |values: &[f32]| values[values.len() - token..].to_vec();
        let queries: Vec<_> = all.iter().flat_map(|[q, ..]| last(q)).collect();
        let caches = all.each_ref().map(|[_, k, v, _]| [&k[..], &v[..]]);
        for isa in Isa::available() {
            let kernel = CachedAttention {
                isa,
                heads: 4,
                key_heads: 2,
                width,
                scale: 2.0 / (width as f32).sqrt(),
            };
            for (row, found) in kernel.forward(&queries, &caches).chunks(token).enumerate() {
                let [q, k, v, _] = &all[row];
                let (shape, q) = (shapes[row], last(q));
                let shared = Heads { heads: 2, ..shape };
                let whole = Attention {
                    isa,
                    q: (Elements::F32(&q), Heads { tokens: 1, ..shape }),
                    k: (Elements::F32(k), shared),
                    v: (Elements::F32(v), shared),
                    scale: kernel.scale,
                    reach: Reach::default(),
                    lengths: None,
                    bias: None,
                    may_round: false,
                };
                assert!(
                    relative_error(found, &widened(&whole.forward(Width::F32).into_f32())) < 1e-5
                );
                assert!(found == on_threads(1, || kernel.forward(&q, &caches[row..=row])));
            }
        }
    }
}
