//! Each case of the audit, in every form that `nn` offers.

use std::collections::HashMap;

use msamp::nn::attention::ScaledDotProduct;
use msamp::nn::{Activation, ModuleT, RNN, loss, ops, rotary_emb};

use super::{Op, index};
use crate::support::*;

const EPS: f64 = 1e-3;

fn batch_norm(x: &[Tensor], train: bool) -> candle_core::Result<Tensor> {
    let (mean, variance) = (x[1].zeros_like()?, x[1].ones_like()?);
    nn::BatchNorm::new(4, mean, variance, x[1].clone(), x[2].clone(), EPS)?.forward_t(&x[0], train)
}

fn recurrent_weights(x: &[Tensor]) -> nn::VarBuilder<'static> {
    let names = ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"].map(str::to_owned);
    let tensors: HashMap<_, _> = names.into_iter().zip(x[1..].iter().cloned()).collect();
    nn::VarBuilder::from_tensors(tensors, x[0].dtype(), CPU)
}

pub fn ops(name: &str) -> Vec<Op> {
    macro_rules! convolution {
        ($layer:ident, $config:expr) => {
            vec![|x| nn::$layer::new(x[1].clone(), Some(x[2].clone()), $config).forward(&x[0])]
        };
    }
    match name {
        "relu" => vec![|x| ops::activate(&x[0], Activation::Relu)],
        "relu2" => vec![|x| ops::activate(&x[0], Activation::Relu2)],
        "relu6" => vec![|x| ops::activate(&x[0], Activation::Relu6)],
        "leaky_relu" => vec![|x| ops::leaky_relu(&x[0], 0.125), |x| {
            ops::activate(&x[0], Activation::LeakyRelu(0.125))
        }],
        "elu" => vec![|x| ops::activate(&x[0], Activation::Elu(1.5))],
        "selu" => vec![|x| ops::selu(&x[0], 1.673_263_2, 1.050_701)],
        "sigmoid" => vec![|x| ops::sigmoid(&x[0]), |x| ops::activate(&x[0], Activation::Sigmoid)],
        "hard_sigmoid" => {
            vec![|x| ops::hard_sigmoid(&x[0]), |x| ops::activate(&x[0], Activation::HardSigmoid)]
        }
        "silu" => vec![|x| ops::silu(&x[0]), |x| ops::activate(&x[0], Activation::Swish)],
        "hard_swish" => vec![|x| ops::activate(&x[0], Activation::HardSwish)],
        "mish" => vec![|x| ops::mish(&x[0]), |x| ops::activate(&x[0], Activation::Mish)],
        "gelu_erf" => vec![|x| ops::activate(&x[0], Activation::Gelu)],
        "gelu" => vec![|x| ops::activate(&x[0], Activation::NewGelu)],
        "silu_mul" => vec![|x| ops::silu_mul(&x[0], &x[1])],
        "swiglu" => vec![|x| ops::swiglu(&x[0]), |x| ops::activate(&x[0], Activation::Swiglu)],
        "prelu" => vec![|x| nn::PReLU::new(x[1].clone(), false).forward(&x[0])],

        "mse" => vec![|x| loss::mse(&x[0], &x[1])],
        "huber" => vec![|x| loss::huber(&x[0], &x[1], 1.5)],
        "bce" => vec![|x| loss::binary_cross_entropy_with_logit(&x[0], &x[1])],
        "nll" => vec![|x| loss::nll(&x[0], &index(&x[0].dims()[..1], 2, 5)?)],
        "cross_entropy" => vec![|x| loss::cross_entropy(&x[0], &index(&x[0].dims()[..1], 2, 5)?)],
        "softmax_0" => vec![|x| ops::softmax(&x[0], 0)],
        "softmax_1" => vec![|x| ops::softmax(&x[0], 1)],
        "log_softmax_0" => vec![|x| ops::log_softmax(&x[0], 0)],
        "log_softmax_1" => vec![|x| ops::log_softmax(&x[0], 1)],

        "linear" => vec![|x| nn::Linear::new(x[1].clone(), Some(x[2].clone())).forward(&x[0])],
        "embedding_3" => {
            vec![|x| nn::Embedding::new(x[0].clone(), 5).forward(&index(&[3, 2], 2, 3)?)]
        }
        "embedding_2048" => {
            vec![|x| nn::Embedding::new(x[0].clone(), 5).forward(&index(&[2048, 2], 2, 3)?)]
        }
        "layer_norm" => {
            vec![|x| nn::LayerNorm::new(x[1].clone(), x[2].clone(), EPS).forward(&x[0]), |x| {
                ops::layer_norm_slow(&x[0], &x[1].unsqueeze(0)?, &x[2], EPS as f32)
            }]
        }
        "rms_norm" => vec![|x| nn::RmsNorm::new(x[1].clone(), EPS).forward(&x[0]), |x| {
            ops::rms_norm_slow(&x[0], &x[1].unsqueeze(0)?, EPS as f32)
        }],
        "group_norm" => {
            vec![|x| nn::GroupNorm::new(x[1].clone(), x[2].clone(), 4, 2, EPS)?.forward(&x[0])]
        }
        "batch_norm" => vec![|x| batch_norm(x, true)],
        "batch_norm_eval" => vec![|x| batch_norm(x, false)],
        "conv1d" => {
            convolution!(Conv1d, nn::Conv1dConfig { stride: 2, padding: 1, ..Default::default() })
        }
        "conv2d" => {
            convolution!(Conv2d, nn::Conv2dConfig { stride: 2, padding: 1, ..Default::default() })
        }
        "conv_transpose1d" => convolution!(
            ConvTranspose1d,
            nn::ConvTranspose1dConfig {
                stride: 2,
                padding: 1,
                output_padding: 1,
                ..Default::default()
            }
        ),
        "conv_transpose2d" => convolution!(
            ConvTranspose2d,
            nn::ConvTranspose2dConfig { stride: 2, padding: 1, output_padding: 1, dilation: 1 }
        ),
        "rope" => vec![|x| rotary_emb::rope(&x[0], &x[1], &x[2]), |x| {
            rotary_emb::rope_slow(&x[0], &x[1], &x[2])
        }],
        "rope_i" => vec![|x| rotary_emb::rope_i(&x[0], &x[1], &x[2]), |x| {
            rotary_emb::rope_i_slow(&x[0], &x[1], &x[2])
        }],
        "attention" => vec![|x| ScaledDotProduct::new().bias(&x[3]).forward(&x[0], &x[1], &x[2])],
        "lstm" => vec![|x| {
            let layer = nn::lstm(3, 2, Default::default(), recurrent_weights(x))?;
            layer.states_to_tensor(&layer.seq(&x[0])?)
        }],
        "gru" => vec![|x| {
            let layer = nn::gru(3, 2, Default::default(), recurrent_weights(x))?;
            // candle joins a GRU's states, where it stacks an LSTM's.
            layer.states_to_tensor(&layer.seq(&x[0])?)?.reshape((x[0].dim(0)?, (), 2))
        }],
        "pixel_shuffle" => vec![|x| ops::pixel_shuffle(&x[0], 2)],
        "pixel_unshuffle" => vec![|x| ops::pixel_unshuffle(&x[0], 2)],
        "replication_pad2d" => vec![|x| ops::replication_pad2d(&x[0], 1)],

        "max_pool2d_2" => vec![|x| ops::max_pool2d(&x[0], 2, 2)],
        "max_pool2d_overlapping" => vec![|x| ops::max_pool2d(&x[0], (3, 2), (2, 1))],
        "avg_pool2d_2" => vec![|x| ops::avg_pool2d(&x[0], 2, 2)],
        "avg_pool2d_48" => vec![|x| ops::avg_pool2d(&x[0], 48, 48)],
        "avg_pool2d_overlapping" => vec![|x| ops::avg_pool2d(&x[0], (3, 2), (2, 1))],
        "upsample_nearest1d_double" => vec![|x| ops::upsample_nearest1d(&x[0], 6)],
        "upsample_nearest1d_uneven" => vec![|x| ops::upsample_nearest1d(&x[0], 7)],
        "upsample_nearest2d_double" => vec![|x| ops::upsample_nearest2d(&x[0], 6, 8)],
        "upsample_nearest2d_uneven" => vec![|x| ops::upsample_nearest2d(&x[0], 7, 3)],
        "upsample_bilinear2d" => vec![|x| ops::upsample_bilinear2d(&x[0], 7, 3, false)],
        "upsample_bilinear2d_corners" => vec![|x| ops::upsample_bilinear2d(&x[0], 7, 3, true)],
        "upsample_bilinear2d_scaled" => {
            vec![|x| ops::upsample_bilinear2d_with_scale(&x[0], 1.5, 2.3, false)]
        }

        "max" => vec![|x| ops::max(&x[0], 1)],
        "min" => vec![|x| ops::min(&x[0], 1)],
        "unfold" => vec![|x| ops::unfold(&x[0], 1, 2, 1)],
        "unfold_apart" => vec![|x| ops::unfold(&x[0], 0, 2, 2)],
        "scatter" => vec![|x| ops::scatter(&x[0], &index(x[1].dims(), 2, 5)?, &x[1], 1)],
        "scatter_add" => vec![|x| ops::scatter_add(&x[0], &index(x[1].dims(), 2, 5)?, &x[1], 1)],
        _ => Vec::new(),
    }
}
