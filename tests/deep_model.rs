//! candle recurses over the graph, most deeply when unoptimised: CI also runs this with `--profile dev`.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use msamp::OptLevel;
use msamp::nn::attention::ScaledDotProduct;
use msamp::nn::{self, Module, Optimizer};

fn train() -> Result<()> {
    let varmap = nn::VarMap::new();
    let vb = nn::seeded_var_builder(&varmap, 0, DType::F32, &Device::Cpu);
    let mut blocks = Vec::new();
    for index in 0..80 {
        let vb = vb.pp(index);
        let layers =
            (0..7).map(|layer| nn::linear(8, 8, vb.pp(layer))).collect::<Result<Vec<_>, _>>()?;
        blocks.push((
            layers,
            nn::rms_norm(8, 1e-5, vb.pp("first"))?,
            nn::rms_norm(8, 1e-5, vb.pp("second"))?,
        ));
    }
    let mut optimizer =
        msamp::initialize(&varmap, nn::AdamW::new_lr(varmap.all_vars(), 1e-3)?, OptLevel::O2)?.1;
    optimizer.configure(|options| options.strict = true)?;
    let table = Tensor::ones((3, 2), DType::F32, &Device::Cpu)?.affine(0.7, 0.0)?;
    let mut losses = Vec::new();
    for _ in 0..4 {
        let mut x = Tensor::arange(0f32, 24.0, &Device::Cpu)?.sin()?.reshape((1, 3, 8))?;
        for (layers, first, second) in &blocks {
            let normed = first.forward(&x)?;
            let heads = |index: usize| {
                layers[index].forward(&normed)?.reshape((1, 3, 2, 4))?.transpose(1, 2)?.contiguous()
            };
            let rotated = |index: usize| nn::rotary_emb::rope(&heads(index)?, &table, &table);
            let mixed = ScaledDotProduct::new().causal(true).forward(
                &rotated(0)?,
                &rotated(1)?,
                &heads(2)?,
            )?;
            x = (layers[3].forward(&mixed.transpose(1, 2)?.reshape((1, 3, 8))?)? + x)?;
            let normed = second.forward(&x)?;
            x = (layers[6]
                .forward(&(layers[4].forward(&normed)?.silu()? * layers[5].forward(&normed)?)?)?
                + x)?;
        }
        let loss = x.sqr()?.mean_all()?;
        optimizer.backward_step(&loss)?;
        losses.push(loss.to_scalar::<f32>()?);
    }
    assert!(losses[3] < losses[0], "{losses:?}");
    Ok(())
}

#[test]
fn eighty_transformer_blocks_train_on_a_2_mib_thread() -> Result<()> {
    std::thread::Builder::new().stack_size(2 << 20).spawn(train)?.join().unwrap()
}
