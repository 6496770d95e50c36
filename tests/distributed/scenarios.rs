use msamp::distributed::{DataParallel, FsdpAdam, FsdpAdamW};

use crate::Rank;
use crate::support::*;

/// Its layers have 13, 1 and 5 rows, which leaves shards uneven and empty. None has 16, so all are sharded.
pub struct Net {
    pub varmap: VarMap,
    table: nn::Embedding,
    wide: nn::Linear,
    single: nn::Linear,
    spare: nn::Linear,
    device: Device,
}

impl Net {
    pub fn new(seed: u64, device: &Device) -> Result<Self> {
        let varmap = VarMap::new();
        let vb = nn::seeded_var_builder(&varmap, seed, DType::F32, device);
        Ok(Self {
            table: nn::embedding(20, 288, vb.pp("table"))?,
            wide: nn::linear(288, 13, vb.pp("wide"))?,
            single: nn::linear(13, 1, vb.pp("single"))?,
            spare: nn::linear_no_bias(13, 5, vb.pp("spare"))?,
            device: device.clone(),
            varmap,
        })
    }

    pub fn low_bit(&self) -> Result<(Fp8Model, LbAdamW)> {
        self.low_bit_with(Config::new(OptLevel::O2))
    }

    fn low_bit_with(&self, config: Config) -> Result<(Fp8Model, LbAdamW)> {
        let params = ParamsAdamW { lr: 1e-3, ..Default::default() };
        Ok(initialize_with(&self.varmap, AdamW::from_varmap(&self.varmap, params)?, config)?)
    }

    /// Batch `n` looks up the rows `n`, `n + 1` and 19.
    fn hidden(&self, batch: usize) -> Result<Tensor> {
        let ids = Tensor::new(&[19, batch as u32 % 18, batch as u32 % 18 + 1, 19], &self.device)?;
        Ok(self.wide.forward(&nn::ops::dropout(&self.table.forward(&ids)?, 0.1)?)?.tanh()?)
    }

    pub fn loss(&self, batch: usize) -> Result<Tensor> {
        let hidden = self.hidden(batch)?;
        let outputs =
            Tensor::cat(&[self.single.forward(&hidden)?, self.spare.forward(&hidden)?], 1)?;
        Ok((outputs - 0.5)?.sqr()?.mean_all()?)
    }

    fn seeded_grads(&self, batch: usize) -> Result<GradStore> {
        nn::seed_dropout(batch as u64);
        Ok(self.loss(batch)?.backward()?)
    }
}

impl Rank {
    fn number(&self) -> usize {
        self.group.rank()
    }

    fn size(&self) -> usize {
        self.group.world_size()
    }

    /// Each rank starts from other weights.
    pub fn start(&self, sharded: bool) -> Result<(Net, Fp8Model, AnyAdam)> {
        self.start_with(sharded, Config::new(OptLevel::O2))
    }

    fn start_with(&self, sharded: bool, config: Config) -> Result<(Net, Fp8Model, AnyAdam)> {
        let net = Net::new(self.number() as u64, &self.device)?;
        let (model, optimizer) = net.low_bit_with(config)?;
        let optimizer = match sharded {
            true => FsdpAdamW::wrap(optimizer, &net.varmap, self.group.clone())?.into(),
            false => DataParallel::wrap(optimizer, &net.varmap, self.group.clone())?.into(),
        };
        nn::seed_dropout(self.number() as u64);
        Ok((net, model, optimizer))
    }

    pub fn train(
        &self,
        net: &Net,
        optimizer: &mut AnyAdam,
        steps: std::ops::Range<usize>,
    ) -> Result<()> {
        steps.into_iter().try_for_each(|step| {
            Ok(optimizer.backward_step(&net.loss(step * self.size() + self.number())?)?)
        })
    }

    #[track_caller]
    fn assert_all_have(&self, value: &impl std::fmt::Debug) -> Result<()> {
        let all = self.group.all_gather(format!("{value:?}").as_bytes())?;
        assert!(
            all.len() == self.size() && all.iter().all(|other| *other == all[0]),
            "the ranks differ"
        );
        Ok(())
    }

    pub fn checkpoint(&self, model: &Fp8Model, optimizer: &AnyAdam, name: &str) -> Result<Vec<u8>> {
        model.save_checkpoint(optimizer, self.folder.join(name))?;
        Ok(std::fs::read(self.folder.join(name))?)
    }

    fn exported(&self, model: &Fp8Model, optimizer: &AnyAdam) -> Result<Snapshot> {
        let path = self.folder.join("exported");
        model.export_gathered(optimizer, &path, DType::F32)?;
        Ok(candle_core::safetensors::load(path, CPU)?
            .iter()
            .map(|(name, x)| (name.clone(), values(x)))
            .collect())
    }
}

pub(crate) fn gradients_are_the_mean_and_weights_stay_identical(rank: &Rank) -> Result<()> {
    for (level, sharded) in [(OptLevel::O0, false), (OptLevel::O2, false), (OptLevel::O2, true)] {
        let alone = Net::new(0, &rank.device)?;
        let mut reference = optimizer_at(&alone.varmap, level, rate(1e-3))?;
        (0..2 * rank.size())
            .try_for_each(|batch| anyhow::Ok(reference.accumulate(&alone.seeded_grads(batch)?)?))?;
        let (net, mut optimizer) = if level == OptLevel::O0 {
            let net = Net::new(rank.number() as u64, &rank.device)?;
            let optimizer = DataParallel::wrap(
                optimizer_at(&net.varmap, level, rate(1e-3))?,
                &net.varmap,
                rank.group.clone(),
            )?;
            (net, optimizer.into())
        } else {
            rank.start(sharded).map(|(net, _, optimizer)| (net, optimizer))?
        };
        optimizer.configure(|options| options.max_grad_norm = Some(0.01))?;
        optimizer.accumulate(&net.seeded_grads(2 * rank.number())?)?;
        let (grads, nothing) = (net.seeded_grads(2 * rank.number() + 1)?, GradStore::default());
        for name in reference.variable_names() {
            let mean = (reference.gradient(name, &nothing)?.unwrap() / rank.size() as f64)?;
            let tolerance =
                if level == OptLevel::O0 || name.ends_with("bias") { 1e-5 } else { 0.08 };
            assert_close(&optimizer.gradient(name, &grads)?.unwrap(), &mean, tolerance);
        }
        let (norm, expected) =
            (optimizer.grad_norm(&grads)?, reference.grad_norm(&nothing)? / rank.size() as f64);
        assert!((norm / expected - 1.0).abs() < 0.02, "{norm} against {expected}");
        assert_eq!(optimizer.step_with_report(&grads)?.grad_norm, norm);
        for step in 0..2 {
            rank.train(&net, &mut optimizer, step..step + 1)?;
            rank.assert_all_have(
                &[net.wide.weight(), net.single.weight(), net.table.embeddings().clone()]
                    .map(|x| values(&x)),
            )?;
            rank.assert_all_have(&(values(net.wide.bias().unwrap()), optimizer.last_report()))?;
        }
    }
    Ok(())
}

pub(crate) fn a_gradient_on_some_ranks_or_a_sparse_one_reaches_all(rank: &Rank) -> Result<()> {
    let (net, _, mut optimizer) = rank.start(false)?;
    optimizer.configure(|options| options.lazy_mode = true)?;
    let before = snapshot(&net.varmap);
    let last = rank.number() + 1 == rank.size();
    let loss =
        if last { net.spare.forward(&net.hidden(10)?)? } else { net.hidden(0)? }.sum_all()?;
    let report = optimizer.step_with_report(&loss.backward()?)?;
    assert_eq!(report.missing_gradients, ["single.bias", "single.weight"]);
    let after = snapshot(&net.varmap);
    assert!(
        after["spare.weight"] != before["spare.weight"]
            && after["single.weight"] == before["single.weight"]
    );
    let rows = after["table.weight"].chunks(288).zip(before["table.weight"].chunks(288));
    let moved: Vec<_> = rows
        .enumerate()
        .filter(|(_, (after, before))| after != before)
        .map(|(row, _)| row)
        .collect();
    assert_eq!(moved, if rank.size() > 1 { &[0, 1, 10, 11, 19][..] } else { &[10, 11, 19] });
    rank.assert_all_have(&after)?;

    // Rows on some ranks, and a dense gradient on another.
    let loss = if last { net.table.embeddings().sum_all()? } else { net.hidden(0)?.sum_all()? };
    optimizer.backward_step(&loss)?;
    assert!(snapshot(&net.varmap)["table.weight"][5 * 288] != after["table.weight"][5 * 288]);
    rank.assert_all_have(&snapshot(&net.varmap))?;

    let varmap = VarMap::new();
    let norm = nn::batch_norm(3, 1e-5, seeded(&varmap, 0))?;
    let mut optimizer = DataParallel::wrap(
        AdamW::from_varmap(&varmap, Default::default())?,
        &varmap,
        rank.group.clone(),
    )?;
    optimizer.backward_step(
        &nn::ModuleT::forward_t(&norm, &normal(rank.number() as u64, &[8, 3]), true)?.sum_all()?,
    )?;
    rank.assert_all_have(&snapshot(&varmap))
}

pub(crate) fn sharded_layers_scale_per_row_as_whole_ones_do(rank: &Rank) -> Result<()> {
    let per_row = || Config::new(OptLevel::O2).recipe(Recipe::PerRow);
    let (net, model, mut optimizer) = rank.start_with(true, per_row())?;
    rank.train(&net, &mut optimizer, 0..2)?;
    rank.checkpoint(&model, &optimizer, "per-row")?;
    // The table's gradient has passed through every layer's transposed cast.
    let observed = |net: &Net, optimizer: &AnyAdam| -> Result<_> {
        nn::seed_dropout(0);
        let loss = net.loss(rank.number())?;
        Ok((
            values(&loss),
            values(&optimizer.gradient("table.weight", &loss.backward()?)?.unwrap()),
        ))
    };
    let expected = observed(&net, &optimizer)?;
    let precise = nn::full_precision(|| net.wide.forward(net.table.embeddings()));
    assert_fails!(precise, Error::ShardedInFullPrecision { name } if name == "wide.weight");
    for (sharded, config) in [(false, per_row()), (true, Config::new(OptLevel::O2))] {
        let (net, model, mut optimizer) = rank.start_with(sharded, config)?;
        model.load_checkpoint(&mut optimizer, rank.folder.join("per-row"))?;
        assert!(observed(&net, &optimizer)? == expected);
    }
    if rank.size() > 1 {
        let own = Config::new(OptLevel::O2).recipe(RECIPES[rank.number() % 2]);
        let error = rank.start_with(false, own).map(drop).unwrap_err();
        assert!(matches!(error.downcast_ref(), Some(Error::RanksDiffer { .. })), "{error}");
    }
    Ok(())
}

pub(crate) fn sharding_trains_as_replication_does(rank: &Rank) -> Result<()> {
    let start = snapshot(&Net::new(0, CPU)?.varmap);
    let mut changes = Vec::new();
    for sharded in [false, true] {
        let (net, model, mut optimizer) = rank.start(sharded)?;
        rank.train(&net, &mut optimizer, 0..4)?;
        let weights = rank.exported(&model, &optimizer)?;
        let change = |name: &str| {
            weights[name].iter().zip(&start[name]).map(|(a, b)| a - b).collect::<Vec<_>>()
        };
        changes.push((
            ["wide.weight", "single.weight", "spare.weight"].map(change),
            optimizer.state_bytes(),
        ));

        // The layers multiply by what a cast of the whole master gives.
        let master = Tensor::new(&weights["wide.weight"][..], CPU)?
            .reshape((13, 288))?
            .to_dtype(DType::F32)?;
        let whole = nn::Linear::new(
            Var::from_tensor(&master)?.into_inner(),
            net.wide.bias().map(|bias| bias.detach().to_device(CPU)).transpose()?,
        );
        let (whole, x) = (initialize(whole, None, OptLevel::O2)?.0, normal(0, &[3, 288]));
        let found = values(&net.wide.forward(&x.to_device(&rank.device)?)?);
        assert!(distance(&found, &values(&whole.forward(&x)?)) < 1e-3);
        assert_eq!(values(&net.wide.weight()) == values(&master), !sharded);
    }
    for (sharded, replicated) in changes[1].0.iter().zip(&changes[0].0) {
        assert!(
            distance(sharded, replicated) < 0.25,
            "the updates differ by {}",
            distance(sharded, replicated)
        );
    }
    assert!(changes[1].1 < changes[0].1 || rank.size() == 1);

    let net = Net::new(0, &rank.device)?;
    let adam =
        initialize(&net.varmap, Adam::from_varmap(&net.varmap, Default::default())?, OptLevel::O1)?
            .1;
    let mut optimizer = FsdpAdam::wrap(adam, &net.varmap, rank.group.clone())?;
    let penalty = || anyhow::Ok(net.wide.weight().sqr()?.sum_all()?);
    let before = scalar(&penalty()?);
    (0..3).try_for_each(|_| anyhow::Ok(optimizer.backward_step(&penalty()?)?))?;
    assert!(scalar(&penalty()?) < 0.98 * before);
    Ok(())
}

pub(crate) fn a_narrow_layer_beside_wide_ones_stays_whole(rank: &Rank) -> Result<()> {
    let mut outputs = Vec::new();
    for sharded in [false, true] {
        let (varmap, x) = (VarMap::new(), normal(0, &[4, 32]).to_device(&rank.device)?);
        let vb = nn::seeded_var_builder(&varmap, 0, DType::F32, &rank.device);
        let (wide, head) = (nn::linear(32, 32, vb.pp("wide"))?, nn::linear(32, 2, vb.pp("head"))?);
        let optimizer = initialize(&varmap, None, OptLevel::O2)?.1;
        let _kept =
            sharded.then(|| FsdpAdamW::wrap(optimizer, &varmap, rank.group.clone())).transpose()?;
        assert_eq!(entry(&varmap, "head.weight").dims(), [2, 32]);
        assert_eq!(entry(&varmap, "wide.weight").dims() != [32, 32], sharded);
        outputs.push(values(&x.apply(&wide)?.apply(&head)?));
    }
    assert_eq!(outputs[0], outputs[1]);
    Ok(())
}

pub(crate) fn one_ranks_bad_gradient_or_request_skips_the_step_on_all(rank: &Rank) -> Result<()> {
    for sharded in [false, true] {
        let (net, model, mut optimizer) = rank.start(sharded)?;
        rank.train(&net, &mut optimizer, 0..1)?;
        let (before, last) = (rank.exported(&model, &optimizer)?, rank.number() + 1 == rank.size());
        // Only the last rank owns a row of this weight, and rank 0 has the bad gradient.
        let bad =
            (net.single.weight().sum_all()? * if rank.number() == 0 { f64::NAN } else { 1.0 })?;
        let report = optimizer.step_with_report(&(net.loss(0)? + bad)?.backward()?)?;
        assert_eq!(
            report.skipped,
            Some(SkipReason::NonFiniteGradient { name: "single.weight".into() })
        );
        let report = if last {
            optimizer.skip_step()?
        } else {
            optimizer.step_with_report(&net.seeded_grads(0)?)?
        };
        assert_eq!(report.skipped, Some(SkipReason::Requested));
        assert!(rank.exported(&model, &optimizer)? == before);
        assert_eq!((optimizer.applied_steps(), optimizer.skipped_steps()), (1, 2));
    }
    Ok(())
}

pub(crate) fn checkpoints_resume_exactly_and_load_in_one_process(rank: &Rank) -> Result<()> {
    for sharded in [false, true] {
        let (net, model, mut optimizer) = rank.start(sharded)?;
        optimizer.configure(|options| options.amsgrad = true)?;
        rank.train(&net, &mut optimizer, 0..2)?;
        let (middle, weights) =
            (rank.checkpoint(&model, &optimizer, "middle")?, rank.exported(&model, &optimizer)?);
        rank.train(&net, &mut optimizer, 2..4)?;
        let end = rank.checkpoint(&model, &optimizer, "end")?;

        let (net, model, mut optimizer) = rank.start(sharded)?;
        model.load_checkpoint(&mut optimizer, rank.folder.join("middle"))?;
        rank.train(&net, &mut optimizer, 2..4)?;
        assert!(rank.checkpoint(&model, &optimizer, "resumed")? == end && end != middle);

        let alone = Net::new(9, CPU)?;
        let (model, mut optimizer) = alone.low_bit()?;
        model.load_checkpoint(&mut optimizer, rank.folder.join("middle"))?;
        assert!(snapshot(&alone.varmap) == weights && optimizer.applied_steps() == 2);
    }
    Ok(())
}

pub(crate) fn no_route_saves_partial_weights(rank: &Rank) -> Result<()> {
    let (net, model, _optimizer) = rank.start(true)?;
    let path = rank.folder.join("never");
    assert!(net.varmap.save(&path).is_err());
    assert_fails!(model.export(&path), Error::Sharded { .. });
    assert_fails!(Fp8Model::new(&net.varmap).export_as(&path, DType::F32), Error::Sharded { .. });
    assert_fails!(model.set([("wide.weight", normal(0, &[13, 288]))]), Error::Sharded { .. });
    assert_fails!(AdamW::from_varmap(&net.varmap, Default::default()), Error::Sharded { .. });
    let mut other = AdamW::new_lr(vec![entry(&net.varmap, "wide.bias")], 0.1)?;
    other.name_variables(&net.varmap)?;
    assert_fails!(model.save_checkpoint(&other, &path), Error::Sharded { .. });
    assert_fails!(model.export_gathered(&other, &path, DType::F32), Error::Sharded { .. });
    assert!(!path.exists());

    let varmap = VarMap::new();
    let _layer = nn::linear(4, 4, seeded(&varmap, 0).pp("fc"))?;
    let adapters = msamp::Adapters::attach(&varmap, msamp::models::Lora::new(2, 1.0), |_| true)?;
    let _sharded =
        FsdpAdamW::wrap(initialize(&varmap, None, OptLevel::O2)?.1, &varmap, rank.group.clone())?;
    assert_fails!(adapters.export_merged(&path), Error::Sharded { .. });
    Ok(())
}

pub(crate) fn differing_ranks_get_a_typed_error(rank: &Rank) -> Result<()> {
    assert_fails!(DataParallel::new(Vec::new(), rate(0.1)), Error::NotDistributable { .. });
    let (net, _, mut optimizer) = rank.start(false)?;
    if rank.size() == 1 {
        return Ok(());
    }
    let odd = rank.number() == 1;
    optimizer.set_learning_rate(if odd { 0.1 } else { 0.2 });
    assert_fails!(optimizer.backward_step(&net.loss(0)?), Error::RanksDiffer { .. });
    let path = rank.folder.join("never");
    let out_of_step =
        if odd { optimizer.save_checkpoint(&path) } else { optimizer.step_accumulated().map(drop) };
    assert_fails!(out_of_step, Error::RanksDiffer { .. });

    for label in ["`extra`", "hyperparameters", "options", "kind of optimizer"] {
        let net = Net::new(rank.number() as u64, &rank.device)?;
        if label == "`extra`" {
            nn::seeded_var_builder(&net.varmap, 0, DType::F32, &rank.device)
                .get(if odd { 2 } else { 3 }, "extra")?;
        }
        let (mut optimizer, before) = (net.low_bit()?.1, snapshot(&net.varmap));
        optimizer.set_learning_rate(if odd && label == "hyperparameters" { 0.1 } else { 0.2 });
        optimizer.configure(|options| options.amsgrad = odd && label == "options")?;
        let joined = match odd && label == "kind of optimizer" {
            true => DataParallel::wrap(optimizer, &net.varmap, rank.group.clone()).map(drop),
            false => FsdpAdamW::wrap(optimizer, &net.varmap, rank.group.clone()).map(drop),
        };
        assert_fails!(joined, Error::RanksDiffer { what } if what.contains(label));
        assert!(snapshot(&net.varmap) == before);
    }
    Ok(())
}

pub(crate) fn one_ranks_error_is_an_error_on_all(rank: &Rank) -> Result<()> {
    let (net, model, mut optimizer) = rank.start(true)?;
    rank.train(&net, &mut optimizer, 0..1)?;
    let (saved, first) = (rank.checkpoint(&model, &optimizer, "good")?, rank.number() == 0);
    let unwritable = model.save_checkpoint(&optimizer, rank.folder.join("absent/file"));
    let unreadable = model
        .load_checkpoint(&mut optimizer, rank.folder.join(if first { "absent" } else { "good" }));
    for outcome in [unwritable, unreadable] {
        match first {
            true => assert_fails!(outcome, Error::Io { .. }),
            false => {
                assert_fails!(outcome, Error::RankFailed { rank: 0, reason } if reason.contains("absent"))
            }
        }
    }
    let bias = net.wide.bias().unwrap();
    let outcome = optimizer
        .step_with_report(&store(&[(bias, &bias.narrow(0, 0, if first { 2 } else { 13 })?)]));
    match first {
        true => assert_fails!(outcome, Error::Mismatch { .. }),
        false => assert_fails!(outcome, Error::RankFailed { rank: 0, .. }),
    }
    assert!(rank.checkpoint(&model, &optimizer, "again")? == saved);
    Ok(())
}

pub(crate) fn lean_options_train_alike_on_all_ranks_or_are_refused(rank: &Rank) -> Result<()> {
    let o2 = || Config::new(OptLevel::O2);
    for sharded in [false, true] {
        let start = || {
            let (net, model, mut optimizer) =
                nn::weights_in_f16(|| rank.start_with(sharded, o2().factored(!sharded)))?;
            optimizer.set_params(ParamsFusedAdam { beta1: 0.0, ..optimizer.params().clone() });
            anyhow::Ok((net, model, optimizer))
        };
        let ((net, model, mut optimizer), (other, other_model, mut loader)) = (start()?, start()?);
        let loss = || anyhow::Ok(scalar(&nn::isolated(0, || nn::no_grad(|| net.loss(0)))?));
        let before = loss()?;
        rank.train(&net, &mut optimizer, 0..2)?;
        rank.checkpoint(&model, &optimizer, "lean")?;
        rank.train(&net, &mut optimizer, 2..3)?;
        let expected = rank.checkpoint(&model, &optimizer, "first")?;
        rank.assert_all_have(&(loss()?, values(net.table.embeddings())))?;
        assert!(loss()? < before);
        other_model.load_checkpoint(&mut loader, rank.folder.join("lean"))?;
        rank.train(&other, &mut loader, 2..3)?;
        assert!(rank.checkpoint(&other_model, &loader, "second")? == expected);

        assert_fails!(
            optimizer.configure(|options| options.step_in_backward = true),
            Error::ConflictingSettings { .. }
        );
        assert_eq!(optimizer.configure(|options| options.factored = true).is_err(), sharded);
    }
    for (sharded, config) in [(true, o2().factored(true)), (false, o2().step_in_backward(true))] {
        let error = rank.start_with(sharded, config).map(drop).unwrap_err();
        assert!(matches!(error.downcast_ref(), Some(Error::ConflictingSettings { .. })), "{error}");
    }
    Ok(())
}

pub(crate) fn freezing_and_the_average_work_on_shards(rank: &Rank) -> Result<()> {
    let (net, model, mut optimizer) = rank.start(true)?;
    optimizer.configure(|options| (options.average_decay, options.strict) = (Some(0.5), true))?;
    optimizer.freeze(|name| name.starts_with("spare."))?;
    let (start, mut trained) = (rank.exported(&model, &optimizer)?, Vec::new());
    for step in 0..2 {
        rank.train(&net, &mut optimizer, step..step + 1)?;
        trained.push(rank.exported(&model, &optimizer)?);
    }
    assert_eq!(trained[1]["spare.weight"], start["spare.weight"]);
    let saved = rank.checkpoint(&model, &optimizer, "averaged")?;
    let average =
        values(&candle_core::safetensors::load_buffer(&saved, CPU)?["average/wide.weight"]);
    let steps = trained[0]["wide.weight"].iter().zip(&trained[1]["wide.weight"]);
    assert!(distance(&average, &steps.map(|(a, b)| (a + b) / 2.0).collect::<Vec<_>>()) < 1e-6);

    let codes = values(&net.wide.weight());
    let averaged = optimizer.with_average(|| values(&net.wide.weight()))?;
    rank.assert_all_have(&averaged)?;
    assert!(averaged != codes && values(&net.wide.weight()) == codes);
    let (_net, model, mut resumed) = rank.start(true)?;
    model.load_checkpoint(&mut resumed, rank.folder.join("averaged"))?;
    assert!(rank.checkpoint(&model, &resumed, "again")? == saved);

    assert_fails!(
        optimizer.step_with(&GradStore::default(), |_| Ok(None)),
        Error::ConflictingSettings { .. }
    );
    if rank.size() > 1 {
        if rank.number() == 0 {
            optimizer.unfreeze(|_| true)?;
        }
        assert_fails!(optimizer.step_accumulated(), Error::RanksDiffer { .. });
    }
    Ok(())
}

pub(crate) fn what_began_frozen_trains_alike_once_unfrozen(rank: &Rank) -> Result<()> {
    for sharded in [false, true] {
        let config = Config::new(OptLevel::O2).freeze(|name| name.starts_with("wide."));
        let (net, model, mut optimizer) = rank.start_with(sharded, config)?;
        let start = rank.exported(&model, &optimizer)?;
        rank.train(&net, &mut optimizer, 0..2)?;
        assert_eq!(rank.exported(&model, &optimizer)?["wide.weight"], start["wide.weight"]);

        optimizer.unfreeze(|_| true)?;
        rank.train(&net, &mut optimizer, 2..4)?;
        let trained = values(&net.wide.weight());
        rank.assert_all_have(&trained)?;
        assert!(trained != start["wide.weight"]);

        let saved = rank.checkpoint(&model, &optimizer, "unfrozen")?;
        let config = Config::new(OptLevel::O2).freeze(|name| name.starts_with("wide."));
        let (_net, model, mut resumed) = rank.start_with(sharded, config)?;
        model.load_checkpoint(&mut resumed, rank.folder.join("unfrozen"))?;
        assert!(rank.checkpoint(&model, &resumed, "again")? == saved);
    }
    Ok(())
}
