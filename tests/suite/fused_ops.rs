//! Each fused op against candle's forward, and against finite differences in f64.

use candle_nn::{ops as plain, rotary_emb as plain_rope};
use msamp::nn::attention::ScaledDotProduct;
use msamp::nn::{loss, ops, rotary_emb};

use crate::support::*;

pub type Op<'a> = &'a dyn Fn(&[Tensor]) -> candle_core::Result<Tensor>;

/// The output, and the gradient of each input, of a random weighting of `op`'s output.
pub fn differentiate(op: Op, inputs: &[Tensor], dtype: DType) -> Result<Vec<Tensor>> {
    let vars = inputs
        .iter()
        .map(|x| Ok(Var::from_tensor(&x.to_dtype(dtype)?)?.into_inner()))
        .collect::<Result<Vec<_>>>()?;
    let y = op(&vars)?;
    let grads = (y.to_dtype(DType::F64)? * normal(99, y.dims()).to_dtype(DType::F64)?)?
        .sum_all()?
        .backward()?;
    Ok(std::iter::once(y)
        .chain(vars.iter().map(|var| grads.get(var).expect("the graph is cut").clone()))
        .collect())
}

/// Checks the f64 gradients by finite differences, and the other dtypes against those.
#[track_caller]
pub fn check_gradients(op: Op, shapes: &[&[usize]], dtypes: &[DType]) -> Result<Vec<Tensor>> {
    let inputs: Vec<_> = (0..)
        .zip(shapes)
        .map(|(seed, dims)| normal(seed, dims).to_dtype(DType::BF16)?.to_dtype(DType::F64))
        .collect::<Result<_, _>>()?;
    let exact = differentiate(op, &inputs, DType::F64)?;
    for (index, gradient) in exact[1..].iter().enumerate() {
        let direction = normal(50, gradient.dims()).to_dtype(DType::F64)?;
        let at = |step: f64| -> Result<f64> {
            let mut moved = inputs.clone();
            moved[index] = (&inputs[index] + (&direction * step)?)?;
            Ok(scalar(
                &(op(&moved)? * normal(99, exact[0].dims()).to_dtype(DType::F64)?)?.sum_all()?,
            ))
        };
        let (measured, computed) =
            ((at(1e-6)? - at(-1e-6)?) / 2e-6, scalar(&(gradient * &direction)?.sum_all()?));
        assert!(
            (measured - computed).abs() <= 1e-5 * (1.0 + computed.abs()),
            "input {index}: {measured} against {computed}"
        );
    }
    for &dtype in dtypes {
        for (found, expected) in differentiate(op, &inputs, dtype)?.iter().zip(&exact) {
            assert_eq!(found.dtype(), dtype);
            assert_close(found, expected, tolerance(dtype));
        }
    }
    let tracked: Vec<_> = inputs
        .iter()
        .map(|x| Var::from_tensor(&x.to_dtype(DType::F32)?).map(Var::into_inner))
        .collect::<Result<_, _>>()?;
    assert!(!nn::no_grad(|| op(&tracked))?.track_op());
    Ok(inputs)
}

const DTYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F32 => 1e-5,
        DType::F16 => 4e-3,
        _ => 3e-2,
    }
}

#[track_caller]
fn check(ours: Op, theirs: Op, shapes: &[&[usize]]) -> Result<()> {
    let inputs = check_gradients(ours, shapes, &DTYPES)?;
    let as_dtype = |dtype| inputs.iter().map(|x| x.to_dtype(dtype)).collect::<Result<Vec<_>, _>>();
    let (contiguous, expected) = (as_dtype(DType::F32)?, theirs(&as_dtype(DType::F32)?)?);
    for dtype in DTYPES {
        assert_close(&ours(&as_dtype(dtype)?)?, &expected, tolerance(dtype));
    }
    let strided = contiguous
        .iter()
        .map(|x| x.pad_with_zeros(D::Minus1, 1, 2)?.narrow(D::Minus1, 1, x.dim(D::Minus1)?));
    assert_close(&ours(&strided.collect::<Result<Vec<_>, _>>()?)?, &ours(&contiguous)?, 0.0);
    Ok(())
}

const ROW_SHAPES: [[usize; 3]; 4] = [[1, 2, 3], [2, 3, 8], [3, 1, 21], [7, 40, 130]];

#[test]
fn softmax() -> Result<()> {
    for dims in ROW_SHAPES {
        check(&|x| ops::softmax_last_dim(&x[0]), &|x| plain::softmax_last_dim(&x[0]), &[&dims])?;
    }
    let masked = ops::softmax(&Tensor::new(&[1e4f32, f32::NEG_INFINITY, 1e4], CPU)?, 0)?;
    assert_near(&masked, &[0.5, 0.0, 0.5], 0.0);
    assert!(scalar(&ops::softmax_last_dim(&Tensor::new(&[1.0, f32::NAN], CPU)?)?).is_nan());
    Ok(())
}

#[test]
fn norms_and_their_modules() -> Result<()> {
    for dims in ROW_SHAPES {
        let (two, three): (&[&[usize]], &[&[usize]]) =
            (&[&dims, &dims[2..]], &[&dims, &dims[2..], &dims[2..]]);
        check(&|x| ops::rms_norm(&x[0], &x[1], 0.1), &|x| plain::rms_norm(&x[0], &x[1], 0.1), two)?;
        check(
            &|x| ops::layer_norm(&x[0], &x[1], &x[2], 0.1),
            &|x| plain::layer_norm(&x[0], &x[1], &x[2], 0.1),
            three,
        )?;
        check(
            &|x| nn::RmsNorm::new(x[1].clone(), 0.1).forward(&x[0]),
            &|x| candle_nn::RmsNorm::new(x[1].clone(), 0.1).forward(&x[0]),
            two,
        )?;
        check(
            &|x| nn::LayerNorm::new(x[1].clone(), x[2].clone(), 0.1).forward(&x[0]),
            &|x| candle_nn::LayerNorm::new(x[1].clone(), x[2].clone(), 0.1).forward(&x[0]),
            three,
        )?;
        check(
            &|x| nn::LayerNorm::new_no_bias(x[1].clone(), 0.1).forward(&x[0]),
            &|x| candle_nn::LayerNorm::new_no_bias(x[1].clone(), 0.1).forward(&x[0]),
            two,
        )?;
    }
    Ok(())
}

#[test]
fn rotary_embeddings_with_constant_and_with_trained_tables() -> Result<()> {
    type Rope = fn(&Tensor, &Tensor, &Tensor) -> candle_core::Result<Tensor>;
    let pairs: [(Rope, Rope); 3] = [
        (rotary_emb::rope, plain_rope::rope),
        (rotary_emb::rope_i, plain_rope::rope_i),
        (rotary_emb::rope_thd, plain_rope::rope_thd),
    ];
    for (ours, theirs) in pairs {
        for (x, table) in [
            (&[2, 3, 4, 6], &[5, 3][..]),
            (&[2, 4, 4, 20], &[2, 4, 10]),
            (&[3, 30, 20, 16], &[30, 8]),
        ] {
            let tables = |x: &Tensor| {
                [7, 8].map(|seed| {
                    normal(seed, table).to_dtype(DType::BF16).unwrap().to_dtype(x.dtype()).unwrap()
                })
            };
            let with =
                |rope: Rope| move |x: &[Tensor]| rope(&x[0], &tables(&x[0])[0], &tables(&x[0])[1]);
            check(&with(ours), &with(theirs), &[x])?;
            check_gradients(&|x| ours(&x[0], &x[1], &x[2]), &[x, table, table], &[DType::F32])?;
        }
        assert_fails!(
            ours(&normal(0, &[1, 4, 4, 6]), &normal(0, &[3, 3]), &normal(0, &[3, 3])),
            Error::WrongShape { .. }
        );
    }
    Ok(())
}

#[test]
fn swiglu() -> Result<()> {
    for dims @ [a, b, width] in ROW_SHAPES {
        check(&|x| ops::silu_mul(&x[0], &x[1]), &|x| x[0].silu()? * &x[1], &[&dims, &dims])?;
        check(&|x| ops::swiglu(&x[0]), &|x| plain::swiglu(&x[0]), &[&[a, b, 2 * width]])?;
    }
    let extreme = Tensor::new(&[-1e4f32, 1e4], CPU)?;
    assert_near(&ops::silu_mul(&extreme, &extreme.ones_like()?)?, &[0.0, 1e4], 1e-6);
    Ok(())
}

#[test]
fn cross_entropy_with_and_without_an_ignored_index() -> Result<()> {
    for classes in [5, 8, 9001] {
        let (targets, kept) =
            (Tensor::new(&[4i64, -100, 0, 2], CPU)?, Tensor::new(&[0u32, 2, 3], CPU)?);
        let counted = targets.index_select(&kept, 0)?;
        check(
            &|x| loss::cross_entropy(&x[0], &counted),
            &|x| candle_nn::loss::cross_entropy(&x[0], &counted),
            &[&[3, classes]],
        )?;
        let theirs = |logits: Tensor| {
            candle_nn::loss::cross_entropy(&logits.index_select(&kept, 0)?, &counted)
        };
        check(
            &|x| loss::cross_entropy_ignoring(&x[0], &targets, -100),
            &|x| theirs(x[0].clone()),
            &[&[4, classes]],
        )?;
        check(
            &|x| {
                let loss = loss::linear_cross_entropy(
                    &nn::Linear::new(x[1].clone(), Some(x[2].clone())),
                    &x[0].reshape((2, 2, 7))?,
                    &targets.reshape((2, 2))?,
                    Some(-100),
                )?;
                assert_eq!(loss.dtype().size_in_bytes(), x[0].dtype().size_in_bytes().max(4));
                loss.to_dtype(x[0].dtype())
            },
            &|x| theirs(x[0].matmul(&x[1].t()?)?.broadcast_add(&x[2])?),
            &[&[4, 7], &[classes, 7], &[classes]],
        )?;
    }
    let (logits, none) = (normal(0, &[2, 3]), Tensor::new(&[1u32, 1], CPU)?);
    for dtype in [DType::F32, DType::F64] {
        let results = differentiate(
            &|x| loss::cross_entropy_ignoring(&x[0], &none, 1),
            std::slice::from_ref(&logits),
            dtype,
        )?;
        results.iter().for_each(|result| assert_near(result, &[0.0], 0.0));
    }
    let targets = [
        Tensor::new(&[0u32, 3], CPU)?,
        Tensor::new(&[0i64, -1], CPU)?,
        Tensor::new(&[0u32], CPU)?,
        normal(0, &[2]),
    ];
    let failures = targets.map(|bad| failure(loss::cross_entropy(&logits, &bad)));
    assert_eq!(failures, ["IndexOutOfRange", "IndexOutOfRange", "WrongShape", "WrongDtype"]);
    Ok(())
}

/// Attention by the book, with `visible(batch, query, key)` as its mask.
pub fn naive_attention(
    x: &[Tensor],
    visible: &dyn Fn(usize, usize, usize) -> bool,
) -> candle_core::Result<Tensor> {
    let ((batch, heads, queries, width), (_, kv_heads, keys, _)) = (x[0].dims4()?, x[1].dims4()?);
    let shared = Tensor::from_iter((0..heads).map(|head| (head * kv_heads / heads) as u32), CPU)?;
    let cells = (0..batch * queries * keys)
        .map(|cell| f32::from(visible(cell / keys / queries, cell / keys % queries, cell % keys)));
    let mask = Tensor::from_iter(cells, CPU)?.reshape((batch, 1, queries, keys))?;
    let scores = (x[0].matmul(&x[1].index_select(&shared, 1)?.t()?)? / (width as f64).sqrt())?;
    let weights = plain::softmax(&scores.broadcast_add(&mask.affine(1e9, -1e9)?)?, 3)?
        .broadcast_mul(&mask)?;
    weights.matmul(&x[2].index_select(&shared, 1)?)
}

#[test]
fn attention_with_every_mask_layout_and_grouping() -> Result<()> {
    for (heads, kv_heads, queries, keys) in
        [(2, 2, 3, 3), (6, 2, 70, 70), (4, 1, 5, 67), (2, 1, 70, 4)]
    {
        let shapes: [&[usize]; 3] =
            [&[2, heads, queries, 9], &[2, kv_heads, keys, 9], &[2, kv_heads, keys, 5]];
        // The second sequence is padded on the left, so its first causal queries see nothing.
        let present = |batch: usize, key: usize| batch == 0 || key >= 1;
        let padding = Tensor::from_iter(
            (0..2 * keys).map(|cell| u8::from(present(cell / keys, cell % keys))),
            CPU,
        )?
        .reshape((2, keys))?;
        for (causal, padded) in [(false, false), (true, false), (false, true), (true, true)] {
            let attention = padded
                .then_some(&padding)
                .into_iter()
                .fold(ScaledDotProduct::new().causal(causal), ScaledDotProduct::padding_mask);
            let visible = |batch, query: usize, key: usize| {
                (!causal || key + queries <= query + keys) && (!padded || present(batch, key))
            };
            let theirs = |x: &[Tensor]| naive_attention(x, &visible);
            check(&|x| attention.forward(&x[0], &x[1], &x[2]), &theirs, &shapes)?;
            let swap = |x: &Tensor| x.transpose(1, 2);
            check(
                &|x| {
                    swap(&attention.clone().tokens_first(true).forward(
                        &swap(&x[0])?,
                        &swap(&x[1])?,
                        &swap(&x[2])?,
                    )?)
                },
                &theirs,
                &shapes,
            )?;
        }
    }
    let (q, kv) = (normal(0, &[1, 3, 2, 4]), normal(0, &[1, 2, 2, 4]));
    assert_fails!(ScaledDotProduct::new().forward(&q, &kv, &kv), Error::WrongShape { .. });
    Ok(())
}

#[test]
fn sdpa_with_a_constant_or_trained_bias_and_a_soft_cap() -> Result<()> {
    let (qkv, bias): (&[usize], _) = (&[2, 3, 4, 5], normal(9, &[3, 4, 4]));
    for cap in [1.0, 2.0] {
        let theirs = |x: &[Tensor]| {
            let scores = (x[0].matmul(&x[1].t()?)? * 0.5)?;
            let scores = if cap == 1.0 { scores } else { ((scores / 2.0)?.tanh()? * 2.0)? };
            plain::softmax(&scores.broadcast_add(&bias)?, 3)?.matmul(&x[2])
        };
        check(
            &|x| ops::sdpa(&x[0], &x[1], &x[2], Some(&bias), false, 0.5, cap),
            &theirs,
            &[qkv; 3],
        )?;
        check_gradients(
            &|x| ops::sdpa(&x[0], &x[1], &x[2], Some(&x[3]), true, 0.5, cap),
            &[qkv, qkv, qkv, bias.dims()],
            &DTYPES,
        )?;
    }
    Ok(())
}

#[test]
fn dropout_is_seeded_unbiased_and_differentiable() -> Result<()> {
    let seeded_dropout = |x: &[Tensor]| {
        nn::seed_dropout(3);
        ops::dropout(&x[0], 0.25)
    };
    check_gradients(&seeded_dropout, &[&[50, 700]], &DTYPES)?;
    let ones = Tensor::ones(100_000, DType::F32, CPU)?;
    let (first, second) = (
        seeded_dropout(std::slice::from_ref(&ones))?,
        nn::Dropout::new(0.25).forward(&ones, true)?,
    );
    assert_close(&seeded_dropout(std::slice::from_ref(&ones))?, &first, 0.0);
    // Independent masks have a mean of 1, and so do their products.
    for mean in [
        first.clone(),
        (&first * second)?,
        (&first * first.roll(1, 0)?)?,
        (&first * first.roll(16 * 1024, 0)?)?,
    ] {
        assert_near(&mean.mean_all()?, &[1.0], 0.012);
    }
    assert_close(&nn::Dropout::new(0.25).forward(&ones, false)?, &ones, 0.0);
    assert_fails!(ops::dropout(&ones, 1.0), Error::InvalidArgument { .. });
    Ok(())
}

#[test]
fn the_layer_before_each_fused_op_gets_its_gradient_in_fp8() -> Result<()> {
    let (ones, angles) = (Tensor::ones(32, DType::F32, CPU)?, normal(5, &[24, 16]));
    let heads = |x: &Tensor| x.reshape((1, 1, 24, 32));
    let middles: [Op; 7] = [
        &|x| ops::softmax_last_dim(&x[0]),
        &|x| ops::rms_norm(&x[0], &ones, 1e-5),
        &|x| ops::layer_norm(&x[0], &ones, &ones, 1e-5),
        &|x| rotary_emb::rope(&heads(&x[0])?, &angles.cos()?, &angles.sin()?),
        &|x| rotary_emb::rope_i(&heads(&x[0])?, &angles.cos()?, &angles.sin()?),
        &|x| ops::silu_mul(&x[0], &x[0]),
        &|x| {
            ScaledDotProduct::new().causal(true).forward(
                &heads(&x[0])?,
                &heads(&x[0])?,
                &heads(&x[0])?,
            )
        },
    ];
    for middle in middles {
        let gradient = |level| -> Result<Tensor> {
            let (model, varmap) = Mlp::seeded(0)?;
            let optimizer = optimizer_at(&varmap, level, rate(0.1))?;
            let hidden = middle(&[model.0[0].forward(&normal(1, &[24, 16]))?])?;
            Ok(optimizer
                .gradient("a.weight", &model.0[1].forward(&hidden)?.sqr()?.sum_all()?.backward()?)?
                .unwrap())
        };
        assert_close(&gradient(OptLevel::O2)?, &gradient(OptLevel::O0)?, 0.12);
    }
    Ok(())
}
