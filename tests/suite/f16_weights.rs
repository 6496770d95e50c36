//! Layers that fetch their weights as F16.

use crate::support::*;

struct Net {
    table: nn::Embedding,
    layer: nn::Linear,
    head: nn::Linear,
}

impl Net {
    fn new(vb: nn::VarBuilder) -> Result<Self> {
        let table = nn::embedding(40, 16, vb.pp("table"))?;
        let head = nn::Linear::new(table.embeddings().clone(), None);
        Ok(Self { table, layer: nn::linear(16, 16, vb.pp("layer"))?, head })
    }

    fn hidden(&self) -> Result<Tensor> {
        Ok(self.layer.forward(&self.table.forward(&Tensor::new(&[1u32, 7, 1], CPU)?)?)?)
    }

    /// With gradients that F16 would flush to zero.
    fn tiny_loss(&self) -> Result<Tensor> {
        let fused = nn::loss::linear_cross_entropy(
            &self.head,
            &self.hidden()?,
            &Tensor::new(&[2u32, 3, 4], CPU)?,
            None,
        )?;
        let others = (self.head.forward(&self.hidden()?)?.mean_all()?
            + self.head.weight().sqr()?.mean_all()?)?;
        Ok(((fused + others)? * 1e-9)?)
    }
}

#[test]
fn the_layers_keep_their_dtype_and_their_gradients_their_range() -> Result<()> {
    for (level, tolerance) in [(OptLevel::O0, 1e-5), (OptLevel::O2, 0.01)] {
        let (narrow, wide) = (VarMap::new(), VarMap::new());
        let nets =
            [nn::weights_in_f16(|| Net::new(seeded(&narrow, 0)))?, Net::new(seeded(&wide, 0))?];
        let dtypes =
            ["table.weight", "layer.weight", "layer.bias"].map(|name| entry(&narrow, name).dtype());
        assert_eq!(dtypes, [DType::F16, DType::F16, DType::F32]);
        Fp8Model::new(&wide)
            .set(narrow.data().lock().unwrap().iter().map(|(name, var)| (name, var.as_tensor())))?;
        assert_close(&nn::no_grad(|| nets[0].hidden())?, &nets[1].hidden()?, 1e-6);
        assert_eq!([nets[0].hidden()?.dtype(), nets[0].layer.weight().dtype()], [DType::F32; 2]);

        let gradients = |net: &Net, varmap: &VarMap| -> Result<Vec<Tensor>> {
            let optimizer = optimizer_at(varmap, level, rate(0.1))?;
            let grads = net.tiny_loss()?.backward()?;
            optimizer
                .variable_names()
                .map(|name| Ok(optimizer.gradient(name, &grads)?.unwrap()))
                .collect()
        };
        for (found, expected) in
            gradients(&nets[0], &narrow)?.iter().zip(gradients(&nets[1], &wide)?)
        {
            assert_close(found, &expected, tolerance);
        }
    }
    Ok(())
}

#[test]
fn a_table_keeps_updates_that_are_far_below_its_spacing_and_exports_as_f32() -> Result<()> {
    let (varmap, folder) = (VarMap::new(), tempfile::tempdir()?);
    let table = nn::weights_in_f16(|| nn::embedding(2, 4096, seeded(&varmap, 0)))?;
    let handle = Fp8Model::new(&varmap);
    handle.set([("weight", &Tensor::full(1.5f32, (2, 4096), CPU)?)])?;
    let mut optimizer = optimizer_at(&varmap, OptLevel::O2, rate(2e-5))?;
    for _ in 0..100 {
        optimizer.backward_step(&table.forward(&Tensor::new(&[1u32], CPU)?)?.sum_all()?)?;
    }
    handle.export(folder.path().join("weights"))?;
    let exported = &candle_core::safetensors::load(folder.path().join("weights"), CPU)?["weight"];
    assert_eq!(exported.dtype(), DType::F32);
    assert_near(&(exported - 1.5)?.mean(1)?, &[0.0, -2e-3], 1e-4);
    Ok(())
}

#[test]
fn a_bf16_table_and_a_frozen_layer_stay_as_they_would_be() -> Result<()> {
    let varmap = VarMap::new();
    let net =
        nn::weights_in_f16(|| Net::new(nn::seeded_var_builder(&varmap, 0, DType::BF16, CPU)))?;
    assert_eq!(
        ["table.weight", "layer.weight"].map(|name| entry(&varmap, name).dtype()),
        [DType::BF16, DType::F16]
    );
    assert_eq!(net.hidden()?.dtype(), DType::BF16);

    let vb = nn::VarBuilder::from_tensors(
        [("weight".to_owned(), normal(0, &[4, 4]))].into(),
        DType::F32,
        CPU,
    );
    let frozen = || nn::frozen_as_fp8(|| Ok(nn::linear_no_bias(4, 4, vb.clone())?));
    assert_close(&nn::weights_in_f16(frozen)?.weight(), &frozen()?.weight(), 0.0);
    Ok(())
}

#[test]
fn values_that_f16_cannot_hold_are_refused() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (path, x) = (folder.path().join("weights"), normal(0, &[4, 4]));
    map_of(&[("small.weight", &(&x * 1e-7)?), ("large.weight", &(&x * 1e6)?)]).save(&path)?;
    let vb = Pretrained::open(&[path], &VarMap::new())?.variables(DType::F32, CPU);
    for name in ["large", "small"] {
        let table = nn::weights_in_f16(|| nn::embedding(4, 4, vb.pp(name)));
        assert_fails!(table, Error::Mismatch { reason, .. } if reason.contains(&format!("too {name}")));
    }
    Ok(())
}

#[test]
fn the_gradient_check_confirms_such_a_model() -> Result<()> {
    let varmap = VarMap::new();
    let net = nn::weights_in_f16(|| Net::new(seeded(&varmap, 0)))?;
    let _optimizer = initialize(&varmap, None, OptLevel::O2)?;
    let report = msamp::check_gradients(&varmap, || net.tiny_loss().unwrap() * 1e9)?;
    assert_eq!(report.right.len(), 3, "{report}");
    Ok(())
}
