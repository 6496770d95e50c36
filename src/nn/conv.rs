//! Convolutions. They use candle's kernels, by a route that also has a backward.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
pub use candle_nn::conv::*;

use super::wrap::{candles_forward, plain_forward, wrap_layer};
use crate::param::graph;

wrap_layer! {
    /// A convolution over one dimension.
    Conv1d in conv;
    new new(weight: Tensor, bias: Option<Tensor>, config: Conv1dConfig);
    fn conv1d(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: Conv1dConfig, vb: VarBuilder);
    fn conv1d_no_bias(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: Conv1dConfig, vb: VarBuilder);
}

wrap_layer! {
    /// A convolution over two dimensions.
    Conv2d in conv;
    new new(weight: Tensor, bias: Option<Tensor>, config: Conv2dConfig);
    fn conv2d(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: Conv2dConfig, vb: VarBuilder);
    fn conv2d_no_bias(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: Conv2dConfig, vb: VarBuilder);
}

wrap_layer! {
    /// A transposed convolution over one dimension.
    ConvTranspose1d in conv;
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
    new new(weight: Tensor, bias: Option<Tensor>, config: ConvTranspose2dConfig);
    fn conv_transpose2d(
        in_channels: usize, out_channels: usize, kernel_size: usize, cfg: ConvTranspose2dConfig, vb: VarBuilder
    );
    fn conv_transpose2d_no_bias(
        in_channels: usize, out_channels: usize, kernel_size: usize, cfg: ConvTranspose2dConfig, vb: VarBuilder
    );
}

plain_forward!(ConvTranspose2d);

impl Module for Conv1d {
    /// candle's CPU backward misreads a transposed operand, so a batch of two or more gets a wrong
    /// weight gradient. When one is needed, this convolves an image of one row instead.
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if !graph::tracks(x) && !graph::tracks(self.weight()) {
            return candles_forward(&self.0, x);
        }
        let Conv1dConfig { padding, stride, dilation, groups, cudnn_fwd_algo } = *self.config();
        let config = Conv2dConfig { padding: 0, stride, dilation, groups, cudnn_fwd_algo };
        let row = x.pad_with_zeros(2, padding, padding)?.unsqueeze(2)?;
        Conv2d::new(self.weight().unsqueeze(2)?, self.bias().cloned(), config)
            .forward(&row)?
            .squeeze(2)
    }
}

impl Conv2d {
    /// This convolution with a batch norm in evaluation mode folded into it.
    pub fn absorb_bn(&self, bn: &candle_nn::BatchNorm) -> Result<Self> {
        self.0.absorb_bn(bn).map(Self)
    }
}

impl Module for Conv2d {
    /// candle's backward fails when the stride leaves a different remainder of the height and of
    /// the width. Cutting both remainders off first gives the same output.
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let Conv2dConfig { padding, stride, dilation, .. } = *self.config();
        let remainder = |dim: usize| {
            let reach = dilation * self.weight().dims().get(dim)?.checked_sub(1)? + 1;
            (x.dims().get(dim)? + 2 * padding).checked_sub(reach)?.checked_rem(stride)
        };
        match (remainder(2), remainder(3)) {
            (Some(rows), Some(cols))
                if rows != cols && (graph::tracks(x) || graph::tracks(self.weight())) =>
            {
                let x =
                    x.pad_with_zeros(2, padding, padding)?.pad_with_zeros(3, padding, padding)?;
                let x = x.narrow(2, 0, x.dim(2)? - rows)?.narrow(3, 0, x.dim(3)? - cols)?;
                let config = Conv2dConfig { padding: 0, ..*self.config() };
                candle_nn::Conv2d::new(self.weight().clone(), self.bias().cloned(), config)
                    .forward(&x.contiguous()?)
            }
            _ => candles_forward(&self.0, x),
        }
    }
}

impl Module for ConvTranspose1d {
    /// candle's op has no backward. The same output comes from an ordinary convolution, with the
    /// kernel reversed, over the input spread out by the stride. That also serves every batch of
    /// two or more, which candle's CPU kernel can get wrong.
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if x.dim(0)? <= 1 && !graph::tracks(x) && !graph::tracks(self.weight()) {
            return candles_forward(&self.0, x);
        }
        let ConvTranspose1dConfig { padding, output_padding, stride, dilation, groups } =
            *self.config();
        let ((batch, channels, len), (inputs, outputs, taps)) =
            (x.dims3()?, self.weight().dims3()?);
        if [len, taps, stride, groups].contains(&0) {
            candle_core::bail!(
                "conv_transpose1d needs a length, kernel, stride and group count above zero"
            );
        }
        let spread = x.unsqueeze(3)?.pad_with_zeros(3, 0, stride - 1)?.reshape((
            batch,
            channels,
            len * stride,
        ))?;
        let reach = dilation * (taps - 1);
        let spread = spread.narrow(2, 0, (len - 1) * stride + 1)?;
        let spread = spread.pad_with_zeros(2, reach, reach + output_padding)?;
        let spread = spread.narrow(2, padding, spread.dim(2)?.saturating_sub(2 * padding))?;
        let kernel = self.weight().contiguous()?.flip(&[2])?.reshape((
            groups,
            inputs / groups,
            outputs,
            taps,
        ))?;
        let kernel = kernel.transpose(1, 2)?.reshape((groups * outputs, inputs / groups, taps))?;
        let config = Conv1dConfig { dilation, groups, ..Default::default() };
        Conv1d::new(kernel.contiguous()?, self.bias().cloned(), config)
            .forward(&spread.contiguous()?)
    }
}
