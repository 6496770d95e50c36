//! What the audit leaves out of `nn`'s stand-ins for candle's code: odd shapes, and bad input.

use msamp::nn::{ModuleT, RNN, ops};

use crate::fused_ops::{Op, check_gradients, differentiate};
use crate::support::*;

#[test]
fn pooling_and_upsampling_have_candles_output_and_right_gradients_at_any_size() -> Result<()> {
    for (height, width, kernel, stride) in
        [(3, 3, (3, 3), (1, 1)), (9, 7, (3, 3), (2, 2)), (5, 8, (1, 2), (3, 4))]
    {
        let pairs: [(Op, Op); 4] = [
            (&|x| ops::max_pool2d(&x[0], kernel, stride), &|x| {
                x[0].max_pool2d_with_stride(kernel, stride)
            }),
            (&|x| ops::avg_pool2d(&x[0], kernel, stride), &|x| {
                x[0].avg_pool2d_with_stride(kernel, stride)
            }),
            (&|x| ops::upsample_nearest2d(&x[0], 11, 5), &|x| x[0].upsample_nearest2d(11, 5)),
            (&|x| ops::upsample_bilinear2d(&x[0], 1, 13, true), &|x| {
                x[0].upsample_bilinear2d(1, 13, true)
            }),
        ];
        for (ours, theirs) in pairs {
            // Enough planes for several tasks, and not contiguous.
            let x = [normal(0, &[40, 30, width, height]).transpose(2, 3)?];
            assert_close(&ours(&x)?, &theirs(&x)?, 1e-6);
            let [fused, composed] =
                [DType::F32, DType::F64].map(|dtype| differentiate(ours, &x, dtype));
            assert_close(&fused?[1], &composed?[1], 1e-6);
        }
    }
    for dtype in [DType::F32, DType::F64] {
        let x = Tensor::new(&[[[[1.0, f64::NAN], [3.0, 2.0]]]], CPU)?.to_dtype(dtype)?;
        assert!(scalar(&ops::max_pool2d(&x, 2, 2)?).is_nan());
    }
    Ok(())
}

#[test]
fn a_scattered_value_that_is_overwritten_gets_no_gradient() -> Result<()> {
    let index = Tensor::new(&[[2i64, 0], [2, 1], [0, 1]], CPU)?;
    check_gradients(
        &|x| ops::scatter(&x[0], &index, &x[1], 0),
        &[&[4, 2], &[3, 2]],
        &[DType::F32],
    )?;
    check_gradients(&|x| ops::scatter_add(&x[0], &index, &x[0], 0), &[&[3, 2]], &[DType::F32])?;
    Ok(())
}

#[test]
fn scatter_takes_views_and_leaves_its_base_alone() -> Result<()> {
    let index = Tensor::new(&[[1u32, 1], [2, 0]], CPU)?.narrow(0, 1, 1)?;
    let base = Var::new(&[[1f32, 2., 3.], [4., 5., 6.]], CPU)?;
    let source = Var::new(&[[7f32, 8.]], CPU)?;
    let y = ops::scatter(&base.t()?, &index, &source, 0)?;
    assert_eq!(y.to_vec2::<f32>()?, [[1., 8.], [2., 5.], [7., 6.]]);
    let gradients = (y * Tensor::new(&[[1f32, 2.], [3., 4.], [5., 6.]], CPU)?)?.backward()?;
    assert_eq!(gradients.get(&source).unwrap().to_vec2::<f32>()?, [[5., 2.]]);
    assert_eq!(gradients.get(&base).unwrap().to_vec2::<f32>()?, [[1., 3., 0.], [0., 4., 6.]]);

    ops::scatter(&base.detach(), &index, &source.detach(), 1).unwrap_err();
    ops::scatter(&base.narrow(0, 0, 1)?.detach(), &index, &source.detach(), 1)?;
    ops::scatter(&base.detach(), &index.t()?, &source.t()?.detach(), 1)?;
    assert_eq!(base.to_vec2::<f32>()?, [[1., 2., 3.], [4., 5., 6.]]);
    Ok(())
}

#[test]
fn convolutions_of_every_small_geometry_have_right_gradients_or_a_typed_error() -> Result<()> {
    for case in 0..324 {
        let digit = |place: u32| case / 3usize.pow(place) % 3;
        let (len, taps, stride, padding) = (1 + 2 * digit(0), 1 + digit(1), 1 + digit(2), digit(3));
        let (dilation, output_padding) = (1 + case / 81 % 2, case / 162);
        let reach = dilation * (taps - 1);
        let (groups, cudnn_fwd_algo) = (1, None);
        let layers: [(bool, usize, Op); 4] = [
            (len + 2 * padding > reach, 3, &|x| {
                let config = nn::Conv1dConfig { padding, stride, dilation, groups, cudnn_fwd_algo };
                nn::Conv1d::new(x[1].clone(), None, config).forward(&x[0])
            }),
            (len + 2 * padding > reach, 4, &|x| {
                let config = nn::Conv2dConfig { padding, stride, dilation, groups, cudnn_fwd_algo };
                nn::Conv2d::new(x[1].clone(), None, config).forward(&x[0])
            }),
            ((len - 1) * stride + reach + output_padding >= 2 * padding, 3, &|x| {
                let config =
                    nn::ConvTranspose1dConfig { padding, output_padding, stride, dilation, groups };
                nn::ConvTranspose1d::new(x[1].clone(), None, config).forward(&x[0])
            }),
            ((len - 1) * stride + reach + output_padding >= 2 * padding, 4, &|x| {
                let config =
                    nn::ConvTranspose2dConfig { padding, output_padding, stride, dilation };
                nn::ConvTranspose2d::new(x[1].clone(), None, config).forward(&x[0])
            }),
        ];
        for (index, (fits, rank, layer)) in layers.into_iter().enumerate() {
            let shapes =
                [&[1 + case % 2, 3, len, len + case % 4 / 2][..rank], &[3, 3, taps, taps][..rank]];
            println!("layer {index} in case {case}: {shapes:?}");
            if fits {
                check_gradients(layer, &shapes, &[DType::F32])?;
            } else {
                assert_fails!(
                    layer(&shapes.map(|dims| normal(0, dims))),
                    Error::InvalidArgument { .. }
                );
            }
        }
    }
    Ok(())
}

#[test]
fn impossible_sizes_are_typed_errors() -> Result<()> {
    let x = normal(0, &[1, 2, 3, 3]);
    let norm = nn::batch_norm(2, 1e-5, seeded(&VarMap::new(), 0))?;
    for result in [
        ops::max_pool2d(&x, 4, 1),
        ops::max_pool2d(&x, 0, 1),
        ops::avg_pool2d(&x, 2, 0),
        ops::upsample_nearest2d(&x, 0, 3),
        ops::upsample_bilinear2d_with_scale(&x, f64::NAN, 1.0, false),
        ops::upsample_bilinear2d_with_scale(&x, f64::INFINITY, 1.0, false),
        ops::unfold(&x, 2, 2, 0),
        nn::loss::huber(&x, &x, -1.0),
    ] {
        assert_fails!(result, Error::InvalidArgument { .. });
    }
    assert_fails!(norm.forward_train(&normal(0, &[1, 2])), Error::WrongShape { .. });
    assert_near(norm.running_var(), &[1.0], 0.0);
    Ok(())
}

#[test]
fn a_16_bit_batch_norm_keeps_the_running_statistics_of_an_f32_one() -> Result<()> {
    for remove_mean in [true, false] {
        let run = |dtype| -> Result<Tensor> {
            let vb = nn::seeded_var_builder(&VarMap::new(), 0, dtype, CPU);
            let norm =
                nn::batch_norm(3, nn::BatchNormConfig { remove_mean, ..Default::default() }, vb)?;
            let x = normal(0, &[2048, 3]).affine(3.0, 2.0)?.to_dtype(dtype)?;
            (0..3).try_for_each(|_| norm.forward_train(&x).map(drop))?;
            Ok(norm.forward_t(&x, false)?)
        };
        assert_close(&run(DType::BF16)?, &run(DType::F32)?, 0.01);
    }
    Ok(())
}

#[test]
fn a_layer_whose_weight_was_derived_before_a_step_is_refused() -> Result<()> {
    type Layer = Box<dyn Fn(&Tensor) -> candle_core::Result<Tensor>>;
    fn boxed(layer: impl Module + 'static) -> Result<Layer> {
        Ok(Box::new(move |x| layer.forward(x)))
    }
    let builders: [fn(Tensor) -> Result<Layer>; 7] = [
        |weight| boxed(nn::Linear::new(weight, None)),
        |weight| boxed(nn::Linear::new(normal(1, &[4, 4]), Some(weight.get(0)?))),
        |weight| boxed(nn::Conv1d::new(weight.unsqueeze(2)?, None, Default::default())),
        |weight| boxed(nn::RmsNorm::new(weight.get(0)?, 1e-5)),
        |weight| boxed(nn::GroupNorm::new(weight.get(0)?, weight.get(1)?, 4, 2, 1e-5)?),
        |weight| {
            let table = nn::Embedding::new(weight, 4);
            Ok(Box::new(move |x| table.forward(&x.argmax(2)?)))
        },
        |weight| {
            let rows = weight.narrow(0, 0, 3)?;
            let tensors = [
                ("weight_ih_l0".to_owned(), rows.clone()),
                ("weight_hh_l0".to_owned(), rows.narrow(1, 0, 1)?),
            ];
            let vb = nn::VarBuilder::from_tensors(tensors.into(), DType::F32, CPU);
            let gru = nn::gru(4, 1, nn::GRUConfig::default_no_bias(), vb)?;
            Ok(Box::new(move |x| gru.states_to_tensor(&gru.seq(x)?)))
        },
    ];
    for build in builders {
        let varmap =
            map_of(&[("a", &normal(0, &[4, 4])), ("b", &Tensor::zeros((4, 4), DType::F32, CPU)?)]);
        let (a, b) = (entry(&varmap, "a"), entry(&varmap, "b"));
        let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(0.01))?;
        let mut step = |layer: &Layer| {
            optimizer.backward_step(&layer(&normal(2, &[2, 4, 4]))?.exp()?.sum_all()?)
        };
        let derived = || anyhow::Ok((b.matmul(&a)? + normal(3, &[4, 4]))?);
        let (at_load_time, view) = (build(derived()?)?, build(a.reshape((4, 4))?)?);
        step(&at_load_time)?;
        assert_fails!(step(&at_load_time), Error::DerivedWeight { .. });
        for _ in 0..2 {
            step(&build(derived()?)?)?;
            step(&view)?;
        }
    }
    Ok(())
}
