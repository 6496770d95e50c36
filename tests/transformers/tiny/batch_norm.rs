//! `Mode`, on a SegFormer, which has one batch norm. The case `resnet/training` has timm's values.

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_transformers::Mode;
use candle_transformers::models::repvgg;
use msamp::nn::{self, AdamW, Optimizer, VarBuilder, VarMap};
use msamp::{Error, OptLevel};

use crate::fixture::{CPU, Case};
use crate::images::segformer;

struct Trial {
    case: Case,
    varmap: VarMap,
}

impl Trial {
    fn from_scratch() -> Result<Self> {
        Ok(Self { case: Case::named("segformer")?, varmap: VarMap::new() })
    }

    fn model(&self) -> Result<nn::Func<'static>> {
        segformer(&self.case.config, nn::seeded_var_builder(&self.varmap, 0, DType::F32, CPU))
    }

    fn loss(&self, model: &impl Module) -> Result<Tensor> {
        self.case.loss_of(&model.forward(&self.case.input("pixel_values")?)?)
    }

    fn running_mean(&self) -> Result<Vec<f32>> {
        Ok(self.varmap.data().lock().unwrap()["decode_head.batch_norm.running_mean"].to_vec1()?)
    }
}

#[test]
fn from_scratch_without_a_mode_the_first_step_names_the_line_to_add() -> Result<()> {
    let trial = Trial::from_scratch()?;
    let model = trial.model()?;
    let adam = AdamW::new_lr(trial.varmap.all_vars(), 1e-2)?;
    let (_handle, mut optimizer) = msamp::initialize(&trial.varmap, adam, OptLevel::O2)?;
    let loss = trial.loss(&model)?;
    let evaluated = nn::no_grad(|| trial.loss(&model))?;
    assert_eq!(loss.to_scalar::<f32>()?, evaluated.to_scalar::<f32>()?);

    let error = Error::from(optimizer.backward_step(&loss).unwrap_err());
    let Error::ConflictingSettings { setting, reason, .. } = &error else { panic!("{error}") };
    assert_eq!(setting, "the batch norm `decode_head.batch_norm`");
    assert!(reason.contains("let mode = candle_transformers::Mode::training();"), "{error}");
    Ok(())
}

#[test]
fn weights_that_are_loaded_after_the_build_train_on_their_own_statistics() -> Result<()> {
    let mut trial = Trial::from_scratch()?;
    let model = trial.model()?;
    trial.loss(&model)?;
    let weights = trial.case.weights()?.data().lock().unwrap().clone();
    trial.varmap.set(weights.iter().map(|(name, var)| (name, var.as_tensor())))?;
    let loaded = trial.running_mean()?;
    msamp::backward(&trial.loss(&model)?)?;
    assert_eq!(trial.running_mean()?, loaded);
    Ok(())
}

#[test]
fn a_mode_switches_its_own_model_and_no_other() -> Result<()> {
    let (trial, mode) = (Trial::from_scratch()?, Mode::training());
    let (model, other) = (mode.build(|| trial.model())?, trial.model()?);
    let adam = AdamW::new_lr(trial.varmap.all_vars(), 1e-2)?;
    let (_handle, mut optimizer) = msamp::initialize(&trial.varmap, adam, OptLevel::O2)?;
    optimizer.configure(|options| options.strict = true)?;
    let value = |model| -> Result<f32> { Ok(trial.loss(model)?.to_scalar()?) };
    let first = value(&model)?;
    for _ in 0..8 {
        optimizer.backward_step(&trial.loss(&model)?)?;
    }
    let last = value(&model)?;
    assert!(last < 0.9 * first, "from {first} to {last}");

    let (trained, evaluated) = (trial.running_mean()?, value(&other)?);
    assert_ne!(evaluated, last);
    mode.eval();
    assert_eq!(value(&model)?, evaluated);
    assert_eq!(trial.running_mean()?, trained);
    mode.train();
    assert_eq!(value(&model)?, last);
    assert_ne!(trial.running_mean()?, trained);
    Ok(())
}

#[test]
fn evaluation_mode_that_is_asked_for_has_a_backward() -> Result<()> {
    let trial = Trial::from_scratch()?;
    let model = Mode::evaluation().build(|| trial.model())?;
    msamp::backward(&trial.loss(&model)?)?;
    assert!(trial.running_mean()?.iter().all(|mean| *mean == 0.0));
    Ok(())
}

#[test]
fn statistics_that_could_not_be_kept_are_errors() -> Result<()> {
    let (trial, constants) = (Trial::from_scratch()?, VarBuilder::zeros(DType::F32, CPU));
    let model = Mode::training().build(|| segformer(&trial.case.config, constants.clone()))?;
    let error = trial.loss(&model).unwrap_err().to_string();
    assert!(error.contains("the constant `decode_head.batch_norm.running_mean`"), "{error}");

    let folded = Mode::training().build(|| repvgg::repvgg(&repvgg::Config::a0(), 2, constants));
    let error = folded.expect_err("it was built").to_string();
    assert!(error.contains("folds its batch norms"), "{error}");
    Ok(())
}
