//! Convolutions. They use candle's kernels, by a route that also has a right backward.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
pub use candle_nn::conv::*;

use super::adapter::in_use;
use super::precision::{add_bias, in_f32};
use super::wrap::wrap_layer;
use crate::autograd::graph;
use crate::backend::device::{apart, convolves_16_bits};
use crate::error::Error;

wrap_layer! {
    /// A convolution over one dimension.
    Conv1d in conv;
    weights |layer| [Some(layer.weight()), layer.bias()];
    new new(weight: Tensor, bias: Option<Tensor>, config: Conv1dConfig);
    fn conv1d(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: Conv1dConfig, vb: VarBuilder);
    fn conv1d_no_bias(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: Conv1dConfig, vb: VarBuilder);
}

wrap_layer! {
    /// A convolution over two dimensions.
    Conv2d in conv;
    weights |layer| [Some(layer.weight()), layer.bias()];
    new new(weight: Tensor, bias: Option<Tensor>, config: Conv2dConfig);
    fn conv2d(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: Conv2dConfig, vb: VarBuilder);
    fn conv2d_no_bias(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: Conv2dConfig, vb: VarBuilder);
}

wrap_layer! {
    /// A transposed convolution over one dimension.
    ConvTranspose1d in conv;
    weights |layer| [Some(layer.weight()), layer.bias()];
    new new(weight: Tensor, bias: Option<Tensor>, config: ConvTranspose1dConfig);
    fn conv_transpose1d(
        in_channels: usize, out_channels: usize, kernel_size: usize, cfg: ConvTranspose1dConfig, vb: VarBuilder
    );
    fn conv_transpose1d_no_bias(
        in_channels: usize, out_channels: usize, kernel_size: usize, cfg: ConvTranspose1dConfig, vb: VarBuilder
    );
}

wrap_layer! {
    /// A transposed convolution over two dimensions.
    ConvTranspose2d in conv;
    weights |layer| [Some(layer.weight()), layer.bias()];
    new new(weight: Tensor, bias: Option<Tensor>, config: ConvTranspose2dConfig);
    fn conv_transpose2d(
        in_channels: usize, out_channels: usize, kernel_size: usize, cfg: ConvTranspose2dConfig, vb: VarBuilder
    );
    fn conv_transpose2d_no_bias(
        in_channels: usize, out_channels: usize, kernel_size: usize, cfg: ConvTranspose2dConfig, vb: VarBuilder
    );
}

impl Conv2d {
    /// This convolution with a batch norm in evaluation mode folded into it.
    pub fn absorb_bn(&self, bn: &candle_nn::BatchNorm) -> Result<Self> {
        self.0.absorb_bn(bn).map(Self::from)
    }
}

macro_rules! module {
    ($($layer:ident: $convolve:ident),+) => {$(
        impl Module for $layer {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                let config = *self.config();
                self.1.run(stringify!($layer), x, |x| {
                    with_bias([x, &in_use(self.weight())], self.bias().map(in_use).as_ref(), |x, kernel| {
                        let tracked = graph::tracks(x) || graph::tracks(kernel);
                        apart(x.device(), || $convolve(x, kernel, config, tracked))
                    })
                })
            }
        }
    )+};
}
module!(Conv1d: convolve_1d, Conv2d: convolve_2d, ConvTranspose1d: spread_1d, ConvTranspose2d: spread_2d);

/// Where candle's kernels lack BF16 or sum in 16 bits, all is done in F32.
fn with_bias(
    [x, kernel]: [&Tensor; 2],
    bias: Option<&Tensor>,
    convolve: impl FnOnce(&Tensor, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let biased = |y: Tensor| {
        let per_channel = |bias: &Tensor| {
            let mut dims = vec![1; y.rank() - 1];
            dims[0] = bias.dims1()?;
            bias.to_dtype(y.dtype())?.reshape(dims)
        };
        let bias = bias.map(per_channel).transpose()?;
        add_bias(y, bias.as_ref())
    };
    if convolves_16_bits(x.device()) {
        biased(convolve(x, kernel)?)
    } else {
        in_f32([x, kernel], |[x, kernel]| biased(convolve(x, kernel)?))
    }
}

/// How far the first and last of `taps` lie apart. candle panics on the sizes that this refuses.
fn reach(taps: usize, dilation: usize, others: &[usize]) -> Result<usize> {
    if taps == 0 || dilation == 0 || others.contains(&0) {
        return Err(Error::invalid(
            "a convolution's input size, kernel size, stride, dilation or number of groups",
            0,
            "at least 1",
        )
        .into());
    }
    Ok(dilation * (taps - 1))
}

/// `len - taken`, which must leave something.
fn left_of(len: usize, taken: usize) -> Result<usize> {
    let refuse =
        || Error::invalid("the length of the convolution's output", "0 or less", "at least 1");
    Ok(len.checked_sub(taken).filter(|&left| left > 0).ok_or_else(refuse)?)
}

/// candle's CPU backward misreads a transposed operand, so a batch of two or more gets a wrong
/// weight gradient. When one is needed, this convolves an image of one row instead.
fn convolve_1d(x: &Tensor, kernel: &Tensor, config: Conv1dConfig, tracked: bool) -> Result<Tensor> {
    let Conv1dConfig { padding, stride, dilation, groups, cudnn_fwd_algo } = config;
    let (len, taps) = (x.dims3()?.2, kernel.dims3()?.2);
    left_of(len + 2 * padding, reach(taps, dilation, &[len, stride, groups])?)?;
    if !tracked {
        let (x, kernel) = (x.contiguous()?, kernel.contiguous()?);
        return x.conv1d_with_algo(&kernel, padding, stride, dilation, groups, cudnn_fwd_algo);
    }
    let config = Conv2dConfig { padding: 0, stride, dilation, groups, cudnn_fwd_algo };
    let row = x.pad_with_zeros(2, padding, padding)?.unsqueeze(2)?;
    convolve_2d(&row, &kernel.unsqueeze(2)?, config, true)?.squeeze(2)
}

/// candle's backward fails when the stride leaves a different remainder of the height and of the
/// width, or one as long as the image. Cutting both off first gives the same output.
fn convolve_2d(x: &Tensor, kernel: &Tensor, config: Conv2dConfig, tracked: bool) -> Result<Tensor> {
    let Conv2dConfig { padding, stride, dilation, groups, cudnn_fwd_algo } = config;
    let ((_, _, height, width), (_, _, rows, cols)) = (x.dims4()?, kernel.dims4()?);
    let remainder = |len: usize, taps: usize| -> Result<usize> {
        let starts = left_of(len + 2 * padding, reach(taps, dilation, &[len, stride, groups])?)?;
        Ok((starts - 1) % stride)
    };
    let (rows, cols) = (remainder(height, rows)?, remainder(width, cols)?);
    let convolve = |x: &Tensor, padding: usize| {
        let (x, kernel) = (x.contiguous()?, kernel.contiguous()?);
        x.conv2d_with_algo(&kernel, padding, stride, dilation, groups, cudnn_fwd_algo)
    };
    if !tracked || (rows == cols && rows < height.min(width)) {
        return convolve(x, padding);
    }
    let x = x.pad_with_zeros(2, padding, padding)?.pad_with_zeros(3, padding, padding)?;
    convolve(&x.narrow(2, 0, x.dim(2)? - rows)?.narrow(3, 0, x.dim(3)? - cols)?, 0)
}

/// candle's op has no backward. The same output comes from an ordinary convolution, with the kernel
/// reversed, over the input spread out by the stride. That also serves every batch of two or more,
/// which candle's CPU kernel can get wrong.
fn spread_1d(
    x: &Tensor,
    kernel: &Tensor,
    config: ConvTranspose1dConfig,
    tracked: bool,
) -> Result<Tensor> {
    let ConvTranspose1dConfig { padding, output_padding, stride, dilation, groups } = config;
    let ((batch, channels, len), (inputs, outputs, taps)) = (x.dims3()?, kernel.dims3()?);
    let reach = reach(taps, dilation, &[len, stride, groups])?;
    let spread_len = (len - 1) * stride + 1;
    let output_len = left_of(spread_len + reach + output_padding, 2 * padding)?;
    let (x, kernel) = (x.contiguous()?, kernel.contiguous()?);
    // candle subtracts the padding first, which must not go below zero.
    if batch <= 1 && !tracked && spread_len > 2 * padding {
        return x.conv_transpose1d(&kernel, padding, output_padding, stride, dilation, groups);
    }
    let spread = x.unsqueeze(3)?.pad_with_zeros(3, 0, stride - 1)?;
    let spread = spread.reshape((batch, channels, len * stride))?.narrow(2, 0, spread_len)?;
    let spread = spread.pad_with_zeros(2, reach, reach + output_padding)?;
    let kernel = kernel.flip(&[2])?.reshape((groups, inputs / groups, outputs, taps))?;
    let kernel = kernel.transpose(1, 2)?.reshape((groups * outputs, inputs / groups, taps))?;
    let config = Conv1dConfig { dilation, groups, ..Default::default() };
    convolve_1d(&spread.narrow(2, padding, output_len + reach)?, &kernel, config, tracked)
}

/// candle's backward fails on an output padding of a stride or more, which a dilation allows. So the
/// op then runs with neither padding, and its output is cut to size.
fn spread_2d(
    x: &Tensor,
    kernel: &Tensor,
    config: ConvTranspose2dConfig,
    tracked: bool,
) -> Result<Tensor> {
    let ConvTranspose2dConfig { padding, output_padding, stride, dilation } = config;
    let ((_, _, height, width), (_, _, rows, cols)) = (x.dims4()?, kernel.dims4()?);
    let output_len = |len: usize, taps: usize| {
        let reach = reach(taps, dilation, &[len, stride])?;
        left_of((len - 1) * stride + 1 + reach + output_padding, 2 * padding)
    };
    let (height, width) = (output_len(height, rows)?, output_len(width, cols)?);
    let (x, kernel) = (x.contiguous()?, kernel.contiguous()?);
    if !tracked || output_padding < stride {
        return x.conv_transpose2d(&kernel, padding, output_padding, stride, dilation);
    }
    let y = x.conv_transpose2d(&kernel, 0, 0, stride, dilation)?;
    let y = y.pad_with_zeros(2, 0, output_padding)?.pad_with_zeros(3, 0, output_padding)?;
    y.narrow(2, padding, height)?.narrow(3, padding, width)
}
