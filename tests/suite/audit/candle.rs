//! Each case of the audit through candle's own code, and which of them it gets wrong.

use candle_nn::Activation;

use super::{Op, index};
use crate::support::*;

/// The first line differs from PyTorch only at a kink.
pub const WRONG: &str = "
    abs clamp relu relu6 leaky_relu hard_sigmoid hard_swish norm
    gelu silu mish max min log_sum_exp unfold unfold_apart scatter scatter_add
    matmul_transposed_broadcast conv1d conv2d conv_transpose1d
    max_pool2d_2 max_pool2d_overlapping avg_pool2d_2 avg_pool2d_overlapping upsample_bilinear2d
    upsample_nearest1d_double upsample_nearest1d_uneven upsample_nearest2d_double upsample_nearest2d_uneven";

pub const WRONG_IN_16_BITS: &str = "
    sum mean var broadcast index_add gather_4096 index_select_4096 avg_pool2d_48
    div recip sigmoid tanh conv_transpose2d";

fn biased(y: Tensor, bias: &Tensor) -> candle_core::Result<Tensor> {
    // In F64, so that only the convolution is under test.
    let dims = [&[3], &vec![1; y.rank() - 2][..]].concat();
    y.to_dtype(DType::F64)?
        .broadcast_add(&bias.to_dtype(DType::F64)?.reshape(dims)?)?
        .to_dtype(y.dtype())
}

pub fn ops(name: &str) -> Vec<Op> {
    let op: Op = match name {
        "relu" => |x| x[0].relu(),
        "relu2" => |x| Activation::Relu2.forward(&x[0]),
        "relu6" => |x| Activation::Relu6.forward(&x[0]),
        "leaky_relu" => |x| Activation::LeakyRelu(0.125).forward(&x[0]),
        "elu" => |x| x[0].elu(1.5),
        "sigmoid" => |x| Activation::Sigmoid.forward(&x[0]),
        "hard_sigmoid" => |x| Activation::HardSigmoid.forward(&x[0]),
        "silu" => |x| x[0].silu(),
        "hard_swish" => |x| Activation::HardSwish.forward(&x[0]),
        "mish" => |x| Activation::Mish.forward(&x[0]),
        "gelu_erf" => |x| x[0].gelu_erf(),
        "gelu" => |x| x[0].gelu(),
        "tanh" => |x| x[0].tanh(),
        "erf" => |x| x[0].erf(),
        "abs" => |x| x[0].abs(),
        "neg" => |x| x[0].neg(),
        "clamp" => |x| x[0].clamp(-1.0, 3.0),
        "exp" => |x| x[0].exp(),
        "sin" => |x| x[0].sin(),
        "cos" => |x| x[0].cos(),
        "sqr" => |x| x[0].sqr(),
        "log" => |x| x[0].log(),
        "sqrt" => |x| x[0].sqrt(),
        "recip" => |x| x[0].recip(),
        "powf" => |x| x[0].powf(1.5),
        "affine" => |x| x[0].affine(3.0, -1.0),
        "round" => |x| x[0].round()? + x[0].floor()? + x[0].ceil()? + x[0].sign()? + &x[0],

        "copy" => |x| x[0].copy(),
        "to_dtype" => |x| x[0].to_dtype(DType::F64)?.to_dtype(x[0].dtype()),
        "reshape" => |x| x[0].transpose(0, 2)?.reshape((4, 6)),
        "permute" => |x| x[0].permute((2, 0, 1)),
        "narrow" => |x| x[0].narrow(1, 1, 1)?.narrow(2, 1, 2),
        "flip" => |x| x[0].flip(&[1, 2]),
        "roll" => |x| x[0].roll(1, 2),
        "repeat" => |x| x[0].repeat((2, 1, 2)),
        "pad" => |x| x[0].pad_with_zeros(2, 1, 2),
        "sort" => |x| Ok(x[0].sort_last_dim(true)?.0),
        "cumsum" => |x| x[0].cumsum(1),
        "unfold" => |x| x[0].unfold(1, 2, 1),
        "unfold_apart" => |x| x[0].unfold(0, 2, 2),

        "norm" => |x| x[0].norm(),
        "sum" => |x| x[0].sum(1),
        "mean" => |x| x[0].mean(1),
        "var" => |x| x[0].var(1),
        "max" => |x| x[0].max(1),
        "min" => |x| x[0].min(1),
        "log_sum_exp" => |x| x[0].log_sum_exp(1),

        // The first and the last operand are the same one in the cases named `_itself`.
        "add" | "add_itself" => |x| &x[0] + &x[x.len() - 1],
        "sub" | "sub_itself" => |x| &x[0] - &x[x.len() - 1],
        "mul" | "mul_itself" => |x| &x[0] * &x[x.len() - 1],
        "div" => |x| &x[0] / &x[x.len() - 1],
        "maximum" | "maximum_itself" => |x| x[0].maximum(&x[x.len() - 1]),
        "minimum" | "minimum_itself" => |x| x[0].minimum(&x[x.len() - 1]),
        "cat" | "cat_itself" => |x| Tensor::cat(&[&x[0], &x[x.len() - 1], &x[0]], 1),
        "where" | "where_itself" => |x| x[0].gt(0.0)?.where_cond(&x[0], &x[x.len() - 1]),
        "pow" => |x| x[0].pow(&x[1]),
        "broadcast" => |x| x[0].broadcast_mul(&x[1]),
        "matmul" => |x| x[0].matmul(&x[1]),
        "matmul_itself" => |x| x[0].matmul(&x[0].t()?),
        "matmul_broadcast" => |x| x[0].broadcast_matmul(&x[1]),
        "matmul_transposed_broadcast" => |x| x[0].t()?.matmul(&x[1].broadcast_left(2)?),

        "slice_scatter" => |x| x[0].slice_scatter(&x[1], 1, 1),
        "slice_assign" => |x| x[0].slice_assign(&[0..2, 1..3], &x[1]),
        "scatter" => |x| x[0].scatter(&index(x[1].dims(), 2, 5)?, &x[1], 1),
        "scatter_add" => |x| x[0].scatter_add(&index(x[1].dims(), 2, 5)?, &x[1], 1),
        "index_add" => |x| x[0].index_add(&index(&x[1].dims()[1..], 2, 5)?, &x[1], 1),
        "gather_7" => |x| x[0].gather(&index(&[2, 7], 2, 5)?, 1),
        "gather_4096" => |x| x[0].gather(&index(&[2, 4096], 2, 5)?, 1),
        "index_select_7" => |x| x[0].index_select(&index(&[7], 2, 5)?, 1),
        "index_select_4096" => |x| x[0].index_select(&index(&[4096], 2, 5)?, 1),

        "conv1d" => |x| biased(x[0].conv1d(&x[1], 1, 2, 1, 1)?, &x[2]),
        "conv2d" => |x| biased(x[0].conv2d(&x[1], 1, 2, 1, 1)?, &x[2]),
        "conv_transpose1d" => |x| biased(x[0].conv_transpose1d(&x[1], 1, 1, 2, 1, 1)?, &x[2]),
        "conv_transpose2d" => |x| biased(x[0].conv_transpose2d(&x[1], 1, 1, 2, 1)?, &x[2]),
        "max_pool2d_2" => |x| x[0].max_pool2d(2),
        "max_pool2d_overlapping" => |x| x[0].max_pool2d_with_stride((3, 2), (2, 1)),
        "avg_pool2d_2" => |x| x[0].avg_pool2d(2),
        "avg_pool2d_48" => |x| x[0].avg_pool2d(48),
        "avg_pool2d_overlapping" => |x| x[0].avg_pool2d_with_stride((3, 2), (2, 1)),
        "upsample_nearest1d_double" => |x| x[0].upsample_nearest1d(6),
        "upsample_nearest1d_uneven" => |x| x[0].upsample_nearest1d(7),
        "upsample_nearest2d_double" => |x| x[0].upsample_nearest2d(6, 8),
        "upsample_nearest2d_uneven" => |x| x[0].upsample_nearest2d(7, 3),
        "upsample_bilinear2d" => |x| x[0].upsample_bilinear2d(7, 3, false),
        _ => return Vec::new(),
    };
    vec![op]
}
