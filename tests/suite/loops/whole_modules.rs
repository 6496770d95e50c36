//! What trains beside the low-rank adapters: whole modules, and batch norm's statistics.

use msamp::nn::{ModuleT, RNN};

use crate::support::*;

/// One layer of each kind.
struct Net {
    conv: nn::Conv1d,
    batch_norm: nn::BatchNorm,
    group_norm: nn::GroupNorm,
    prelu: nn::PReLU,
    gru: nn::GRU,
    layer_norm: nn::LayerNorm,
    layers: [nn::Linear; 2],
}

const MODULES: [&str; 7] = ["conv", "bn", "gn", "prelu", "rnn", "ln", "head"];

impl Net {
    fn new(vb: nn::VarBuilder) -> Result<Self> {
        Ok(Self {
            conv: nn::conv1d(3, 4, 1, Default::default(), vb.pp("conv"))?,
            batch_norm: nn::batch_norm(4, 1e-5, vb.pp("bn"))?,
            group_norm: nn::group_norm(2, 4, 1e-5, vb.pp("gn"))?,
            prelu: nn::prelu(Some(4), vb.pp("prelu"))?,
            gru: nn::gru(5, 6, Default::default(), vb.pp("rnn"))?,
            layer_norm: nn::layer_norm(6, 1e-5, vb.pp("ln"))?,
            layers: [nn::linear(6, 6, vb.pp("fc"))?, nn::linear(6, 2, vb.pp("head"))?],
        })
    }

    fn output(&self, train: bool) -> candle_core::Result<Tensor> {
        let x = self.conv.forward(&(normal(0, &[8, 3, 5]) + 2.0)?)?;
        let x = self
            .prelu
            .forward(&self.group_norm.forward(&self.batch_norm.forward_t(&x, train)?)?)?;
        let x = self.layer_norm.forward(self.gru.seq(&x)?[3].h())?;
        self.layers[1].forward(&self.layers[0].forward(&x)?)
    }
}

#[test]
fn they_are_saved_and_exported_and_switch_off_over_variables_and_constants() -> Result<()> {
    let (folder, original) = (tempfile::tempdir()?, VarMap::new());
    let [base, merged] = ["base", "merged"].map(|name| folder.path().join(name));
    let before = Net::new(seeded(&original, 0))?.output(false)?;
    original.save(&base)?;
    for (modules, are_constants) in
        [(&MODULES[..0], false), (&MODULES[..0], true), (&MODULES, false), (&MODULES, true)]
    {
        let open = |path| -> Result<_> {
            let varmap = VarMap::new();
            let files = Pretrained::open(&[path], &varmap)?;
            let build = if are_constants { Pretrained::constants } else { Pretrained::variables };
            Ok((Net::new(build(&files, DType::F32, CPU))?, varmap))
        };
        let (model, varmap) = open(&base)?;
        let lora = Lora::new(2, 4.0).targets(["fc"]).also_train(modules.iter().copied());
        let adapters = Adapters::attach(&varmap, lora, |_| true)?;
        let mut optimizer = optimizer_at(&varmap, OptLevel::O0, rate(0.03))?;
        optimizer.configure(|options| options.strict = true)?;
        for _ in 0..5 {
            optimizer.backward_step(&nn::loss::mse(&model.output(true)?, &normal(1, &[8, 2]))?)?;
        }
        let after = model.output(false)?;
        assert!(distance(&values(&after), &values(&before)) > 0.1);
        nn::without_adapters(|| model.output(true))?;
        assert_close(&nn::without_adapters(|| model.output(false))?, &before, 1e-6);

        adapters.save(&folder, None)?;
        let (reloaded, varmap) = open(&base)?;
        Adapters::load(&varmap, &folder)?;
        assert_close(&reloaded.output(false)?, &after, 1e-6);
        assert_close(&nn::without_adapters(|| reloaded.output(false))?, &before, 1e-6);
        adapters.export_merged(&merged)?;
        assert_close(&open(&merged)?.0.output(false)?, &after, 1e-5);
    }
    Ok(())
}

#[test]
fn a_bare_variable_trains_but_has_no_original_to_give() -> Result<()> {
    let (model, varmap) = Mlp::seeded(0)?;
    let gain = seeded(&varmap, 0).get_with_hints((), "head.gain", nn::Init::Const(1.0))?;
    Adapters::attach(&varmap, Lora::new(2, 4.0).also_train(["head"]), |_| true)?;
    optimizer_at(&varmap, OptLevel::O0, rate(0.01))?.backward_step(&(model.loss(0)? * &gain)?)?;
    assert!(scalar(&gain) < 1.0);
    assert_fails!(nn::without_adapters(|| model.loss(0)), Error::ConflictingSettings { other, .. } if other == "`head.gain`");
    Ok(())
}
