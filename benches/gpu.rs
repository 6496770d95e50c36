//! Times a layer against candle's BF16, and the O2 step against a copy, on a GPU.

use std::time::Instant;

use anyhow::Result;
use candle_core::backend::BackendDevice;
use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, CudaStorage, CustomOp1, DType, Device, Layout, Shape, Tensor, Var};
use clap::Parser;
use msamp::OptLevel;
use msamp::nn::{Module, Optimizer};

/// A step reads the gradient for its norm and again for the update, and reads and writes the
/// master and both moments.
const STEP_BYTES: f64 = (2.0 + 2.0 * 5.0) + 4.0 * 6.0 / 256.0;

#[derive(Parser)]
struct Args {
    /// The layer's rows, inputs and outputs
    #[arg(long, default_value_t = 8192)]
    size: usize,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

/// A scalar whose backward gives its operand a ready gradient, at no further cost.
struct Seed(Tensor);

impl CustomOp1 for Seed {
    fn name(&self) -> &'static str {
        "seed"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        Ok((CpuStorage::F32(vec![0.0]), ().into()))
    }

    fn cuda_fwd(&self, y: &CudaStorage, _: &Layout) -> candle_core::Result<(CudaStorage, Shape)> {
        Ok((y.device.zeros_impl(&().into(), DType::F32)?, ().into()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> candle_core::Result<Option<Tensor>> {
        Ok(Some(self.0.clone()))
    }
}

fn random(device: &Device, dims: (usize, usize), deviation: f32) -> Result<Var> {
    let values = Tensor::randn(0.0, deviation, dims, &Device::Cpu)?.to_dtype(DType::BF16)?;
    Ok(Var::from_tensor(&values.to_device(device)?)?)
}

fn pass(layer: &impl Module, x: &Tensor, dy: &Tensor) -> Result<GradStore> {
    Ok(layer.forward(x)?.apply_op1(Seed(dy.detach()))?.backward()?)
}

/// The median seconds of each job, over rounds in which they take turns.
fn timed<const N: usize>(
    device: &Device,
    mut jobs: [&mut dyn FnMut() -> Result<()>; N],
) -> Result<[f64; N]> {
    const ROUNDS: usize = 7;
    const REPEATS: usize = 10;
    let mut times = [const { Vec::new() }; N];
    for _ in 0..ROUNDS {
        for (job, times) in jobs.iter_mut().zip(&mut times) {
            // The first call refills the memory pool, which waiting empties.
            job()?;
            let stream = device.as_cuda_device()?.cuda_stream();
            stream.record_event(None)?.synchronize()?;
            let start = Instant::now();
            (0..REPEATS).try_for_each(|_| job())?;
            stream.record_event(None)?.synchronize()?;
            times.push(start.elapsed().as_secs_f64() / REPEATS as f64);
        }
    }
    Ok(times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[ROUNDS / 2]
    }))
}

fn main() -> Result<()> {
    let (size, device) = (Args::parse().size, &Device::new_cuda(0)?);
    let layer = |outputs: usize| -> Result<_> {
        Ok(candle_nn::Linear::new(random(device, (outputs, size), 0.02)?.into_inner(), None))
    };
    let (plain, (fp8, _optimizer)) =
        (layer(size)?, msamp::initialize(layer(size)?, None, OptLevel::O2)?);
    let (x, dy) = (random(device, (size, size), 1.0)?, random(device, (size, size), 1.0)?);
    let [ours, theirs] = timed(
        device,
        [&mut || pass(&fp8, &x, &dy).map(drop), &mut || pass(&plain, &x, &dy).map(drop)],
    )?;
    println!(
        "Linear forward + backward at {size} cubed: {:.2} ms, against {:.2} ms in candle's BF16: {:.2}x (target 1.5x)",
        1e3 * ours,
        1e3 * theirs,
        theirs / ours
    );

    let (large, mut optimizer) = msamp::initialize(layer(8 * size)?, None, OptLevel::O2)?;
    let grads = pass(
        &large,
        &random(device, (16, size), 1.0)?.detach(),
        &*random(device, (16, 8 * size), 1e-3)?,
    )?;
    let (master, weights) = (large.master().detach(), (8 * size * size) as f64);
    let [step, copy] =
        timed(device, [&mut || Ok(optimizer.step(&grads)?), &mut || Ok(master.copy().map(drop)?)])?;
    let (moved, copied) = (STEP_BYTES * weights / step, 4.0 * weights / copy);
    println!(
        "O2 step of {weights:e} weights: {:.2} ms, {:.0} GB/s, against {:.0} GB/s for a copy: {:.0}% (target 80%)",
        1e3 * step,
        moved / 1e9,
        copied / 1e9,
        100.0 * moved / copied
    );
    Ok(())
}
