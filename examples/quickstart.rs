//! The README's snippet as a whole program: a small network learns a function, at level O2.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use msamp::nn::{Module, Optimizer};
use msamp::{OptLevel, nn};

fn main() -> Result<()> {
    let device = Device::Cpu;
    let varmap = nn::VarMap::new();
    let vb = nn::VarBuilder::from_varmap(&varmap, DType::F32, &device);
    let model = nn::seq()
        .add(nn::linear(32, 256, vb.pp("hidden"))?)
        .add(nn::Activation::Gelu)
        .add(nn::linear(256, 1, vb.pp("output"))?);
    let optimizer = nn::AdamW::new_lr(varmap.all_vars(), 3e-3)?;

    let (fp8, mut optimizer) = msamp::initialize(&varmap, optimizer, OptLevel::O2)?;
    println!("{}", fp8.report());

    for step in 0..=300 {
        let x = Tensor::randn(0f32, 1.0, (128, 32), &device)?;
        let target = x.narrow(1, 0, 4)?.tanh()?.sum_keepdim(1)?;
        let loss = nn::loss::mse(&model.forward(&x)?, &target)?;
        optimizer.backward_step(&loss)?;
        if step % 50 == 0 {
            println!("step {step:3}  loss {:.4}", loss.to_scalar::<f32>()?);
        }
    }
    Ok(())
}
