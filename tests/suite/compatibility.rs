//! The rest of candle_nn: the same outputs, and no gradient lost.

use msamp::nn::attention::AttnMask;
use msamp::nn::{ModuleT, RNN};

use crate::fused_ops::{check_gradients, naive_attention};
use crate::support::*;

#[test]
fn linear_and_embedding_equal_candles_before_initialize() -> Result<()> {
    for dtype in [DType::F32, DType::F16] {
        let vb = nn::seeded_var_builder(&VarMap::new(), 0, dtype, CPU);
        let (x, ids) = (normal(0, &[2, 3, 5]).to_dtype(dtype)?, Tensor::new(&[[1u32, 3]], CPU)?);
        assert_close(
            &nn::linear::linear(5, 4, vb.clone())?.forward(&x)?,
            &candle_nn::linear(5, 4, vb.clone())?.forward(&x)?,
            0.0,
        );
        assert_close(
            &nn::embedding(4, 5, vb.clone())?.forward(&ids)?,
            &candle_nn::embedding(4, 5, vb)?.forward(&ids)?,
            0.0,
        );
    }
    Ok(())
}

#[test]
fn a_batch_of_transposed_inputs_multiplies_correctly() -> Result<()> {
    let x = normal(0, &[2, 5, 3]).transpose(1, 2)?;
    for weight in [normal(1, &[4, 5]), variable(1, &[4, 5]).into_inner()] {
        let expected = x.get(1)?.matmul(&weight.t()?)?;
        assert_close(&nn::Linear::new(weight, None).forward(&x)?.get(1)?, &expected, 1e-6);
    }
    Ok(())
}

#[test]
fn a_transposed_1d_convolution_has_a_backward() -> Result<()> {
    for (padding, output_padding, stride, dilation, groups) in
        [(0, 0, 1, 1, 1), (1, 1, 2, 1, 1), (3, 2, 3, 2, 2)]
    {
        let config =
            nn::ConvTranspose1dConfig { padding, output_padding, stride, dilation, groups };
        let op = |x: &[Tensor]| {
            nn::ConvTranspose1d::new(x[1].clone(), Some(x[2].clone()), config).forward(&x[0])
        };
        let inputs = check_gradients(&op, &[&[2, 4, 5], &[4, 3, 3], &[3 * groups]], &[DType::F32])?;
        let theirs =
            candle_nn::ConvTranspose1d::new(inputs[1].clone(), Some(inputs[2].clone()), config);
        assert_close(
            &op(&inputs)?.narrow(0, 1, 1)?,
            &theirs.forward(&inputs[0].narrow(0, 1, 1)?)?,
            1e-12,
        );
    }
    Ok(())
}

/// The finite differences go through candle's own forward, since nothing is tracked then.
#[test]
fn convolutions_of_a_batch_have_the_right_gradients() -> Result<()> {
    for (padding, stride, dilation, groups) in [(0, 1, 1, 1), (1, 2, 1, 1), (2, 3, 2, 2)] {
        let config = nn::Conv1dConfig { padding, stride, dilation, groups, ..Default::default() };
        let op =
            |x: &[Tensor]| nn::Conv1d::new(x[1].clone(), Some(x[2].clone()), config).forward(&x[0]);
        check_gradients(&op, &[&[3, 4, 10], &[6, 4 / groups, 3], &[6]], &[DType::F32])?;
        let config = nn::Conv2dConfig { padding, stride, dilation, groups, ..Default::default() };
        let op = |x: &[Tensor]| nn::Conv2d::new(x[1].clone(), None, config).forward(&x[0]);
        check_gradients(&op, &[&[3, 4, 9, 9], &[6, 4 / groups, 3, 3]], &[DType::F32])?;
        let config =
            nn::ConvTranspose2dConfig { padding, output_padding: stride - 1, stride, dilation };
        let op = |x: &[Tensor]| nn::ConvTranspose2d::new(x[1].clone(), None, config).forward(&x[0]);
        check_gradients(&op, &[&[3, 4, 4, 5], &[4, 2, 3, 3]], &[DType::F32])?;
    }
    Ok(())
}

#[test]
fn a_strided_convolution_of_an_uneven_image_has_a_backward() -> Result<()> {
    for (height, width, padding) in [(6, 7, 0), (7, 6, 1), (6, 6, 1)] {
        let config = nn::Conv2dConfig { padding, stride: 2, ..Default::default() };
        let op = |x: &[Tensor]| nn::Conv2d::new(x[1].clone(), None, config).forward(&x[0]);
        check_gradients(&op, &[&[2, 2, height, width], &[3, 2, 3, 3]], &[DType::F32])?;
    }
    Ok(())
}

#[test]
fn flash_attention_has_candles_output_and_a_gradient() -> Result<()> {
    let masks = [
        AttnMask::None,
        AttnMask::causal(),
        AttnMask::causal_with_offset(2),
        AttnMask::Mask(normal(9, &[3, 5])),
    ];
    let [q, k, v] =
        [variable(0, &[1, 3, 4, 8]), variable(1, &[1, 5, 2, 8]), variable(2, &[1, 5, 2, 8])];
    for (mask, softcap) in
        masks.into_iter().flat_map(|mask| [(mask.clone(), None), (mask, Some(2.0))])
    {
        let y = nn::attention::flash_attn::<f32>(&q, &k, &v, 0.3, mask.clone(), None, softcap)?;
        assert_close(
            &y,
            &candle_nn::attention::flash_attn::<f32>(&q, &k, &v, 0.3, mask, None, softcap)?,
            1e-5,
        );
        let grads = y.sqr()?.sum_all()?.backward()?;
        assert!([&q, &k, &v].iter().all(|var| grads.get(var).is_some()));
    }
    let alibi =
        nn::attention::flash_attn::<f32>(&q, &k, &v, 0.3, AttnMask::causal(), Some(8.0), None)?;
    assert_fails!(alibi.backward(), Error::NoBackward { .. });
    Ok(())
}

#[test]
fn packed_attention_has_candles_output_and_a_gradient() -> Result<()> {
    let [q, k, v] = [variable(0, &[7, 4, 8]), variable(1, &[9, 2, 8]), variable(2, &[9, 2, 8])];
    let (queries, keys) = (Tensor::new(&[3u32, 4], CPU)?, Tensor::new(&[5u32, 4], CPU)?);
    for (causal, left, right) in
        [(false, None, None), (true, None, None), (false, Some(1), None), (false, Some(1), Some(1))]
    {
        let y = nn::attention::flash_attn_varlen_cpu(
            &q, &k, &v, None, &queries, &keys, 4, 5, 0.3, causal, left, right,
        )?;
        let expected = candle_nn::attention::flash_attn_varlen_cpu(
            &q, &k, &v, None, &queries, &keys, 4, 5, 0.3, causal, left, right,
        )?;
        assert_close(&y, &expected, 1e-5);
        assert!(y.backward()?.get(&k).is_some());
    }
    Ok(())
}

#[test]
fn caches_pass_the_gradient_of_a_first_append_and_refuse_a_later_one() -> Result<()> {
    let (k, v) = (variable(0, &[1, 2, 3, 4]), variable(1, &[1, 2, 3, 4]));
    macro_rules! check {
        ($cache:ident($($arg:expr),+)) => {{
            let (mut ours, mut theirs) = (nn::kv_cache::$cache::new($($arg),+), candle_nn::kv_cache::$cache::new($($arg),+));
            for first in [true, false, true] {
                if first {
                    ours.reset();
                    theirs.reset();
                }
                let ((keys, values), expected) = (ours.append(&k, &v)?, theirs.append(&k, &v)?);
                assert_close(&keys, &expected.0, 0.0);
                assert_close(&values, &expected.1, 0.0);
                let grads = naive_attention(&[k.detach(), keys, values], &|_, _, _| true)?.backward();
                if first {
                    assert!(grads.is_ok_and(|grads| grads.get(&k).is_some() && grads.get(&v).is_some()));
                } else {
                    assert_fails!(grads, Error::NoBackward { .. });
                }
            }
        }};
    }
    check!(KvCache(2, 8));
    check!(RotatingKvCache(2, 8));
    check!(ConcatKvCache(2));

    let mut builder = nn::kv_cache::ScatteredCacheBuilder::new(1, 8, DType::F32, CPU)?;
    let (keys, _) =
        builder.make_cache(2, 4)?.append(&k, &v, &builder.indices_and_mask(3, &[true])?)?;
    assert_fails!(keys.backward(), Error::NoBackward { .. });

    let mut pair = nn::kv_cache::KvCache::new(2, 8);
    pair.append(&k, &v)?;
    assert!(pair.k_cache().current_data()?.unwrap().backward()?.get(&k).is_some());
    let joined = nn::kv_cache::InterleavedKvCache::new(4).append(&k, &v)?;
    assert_close(&joined, &candle_nn::kv_cache::InterleavedKvCache::new(4).append(&k, &v)?, 0.0);
    assert!(joined.backward()?.get(&v).is_some());
    Ok(())
}

#[test]
fn no_layer_builds_a_graph_in_evaluation_mode() -> Result<()> {
    let varmap = VarMap::new();
    let (vb, x) = (seeded(&varmap, 0), normal(0, &[4, 4, 4]));
    let (converted, table) =
        (nn::linear(4, 4, vb.pp("converted"))?, nn::embedding(4, 4, vb.pp("table"))?);
    let _optimizer = initialize(&varmap, None, OptLevel::O2)?;
    let (batch_norm, lstm) = (
        nn::batch_norm(4, 1e-5, vb.pp("batch"))?,
        nn::lstm(4, 4, Default::default(), vb.pp("lstm"))?,
    );
    let layers: [&dyn Module; 11] = [
        &converted,
        &nn::linear(4, 4, vb.pp("plain"))?,
        &nn::Linear::new(table.embeddings().clone(), None),
        &|x: &Tensor| table.forward(&x.argmax(2)?),
        &|_: &Tensor| Ok(converted.weight()),
        &nn::layer_norm(4, 1e-5, vb.pp("norm"))?,
        &nn::conv1d(4, 4, 3, Default::default(), vb.pp("conv"))?,
        &nn::group_norm(2, 4, 1e-5, vb.pp("group"))?,
        &nn::prelu(None, vb.pp("prelu"))?,
        &|x: &Tensor| batch_norm.forward_t(x, false),
        &|x: &Tensor| lstm.states_to_tensor(&lstm.seq(x)?),
    ];
    for (index, layer) in layers.into_iter().enumerate() {
        let (evaluated, trained) = (nn::no_grad(|| layer.forward(&x))?, layer.forward(&x)?);
        assert!(!evaluated.track_op() && trained.track_op(), "layer {index}");
        assert_close(&evaluated, &trained, 1e-6);
    }
    Ok(())
}
