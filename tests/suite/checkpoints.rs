use std::path::Path;

use crate::support::*;

/// A run that uses every kind of state.
pub struct Run {
    table: nn::Embedding,
    model: Mlp,
    norm: nn::BatchNorm,
    pub varmap: VarMap,
    pub handle: Fp8Model,
    pub optimizer: AnyAdam,
}

impl Run {
    pub fn new(seed: u64, level: OptLevel) -> Result<Self> {
        let varmap = VarMap::new();
        let vb = seeded(&varmap, seed);
        let (table, model) = (nn::embedding(5, 16, vb.pp("table"))?, Mlp::new(vb.clone())?);
        let norm = nn::batch_norm(8, 1e-5, vb.pp("norm"))?;
        let mut optimizer = optimizer_at(&varmap, level, rate(0.01))?;
        // The settings come with seed 0 only, so a resume from another seed must get them from the file.
        if seed == 0 {
            optimizer.set_params(ParamsFusedAdam { weight_decay: 0.1, beta1: 0.8, ..rate(0.02) });
            optimizer.set_group(ParamGroup::no_decay_on_norms_and_biases().lr_ratio(0.5))?;
            optimizer.configure(|options| {
                (options.amsgrad, options.lazy_mode, options.seed, options.max_grad_norm) =
                    (true, true, 7, Some(0.5));
                options.schedule = Some(Schedule::cosine(3, 30));
            })?;
        }
        nn::seed_dropout(seed);
        Ok(Self { table, model, norm, handle: Fp8Model::new(&varmap), varmap, optimizer })
    }

    pub fn train(&mut self, steps: u64) -> Result<()> {
        for _ in 0..steps {
            let step = self.optimizer.applied_steps();
            let rows = self.table.forward(&Tensor::new(&[step as u32 % 5, 1, 3], CPU)?)?;
            let y =
                self.norm.forward_train(&self.model.forward(&nn::ops::dropout(&rows, 0.2)?)?)?;
            self.optimizer.backward_step(&nn::loss::mse(&y, &normal(step, &[3, 8]))?)?;
        }
        Ok(())
    }

    pub fn save(&self, path: &Path) -> msamp::Result<()> {
        self.handle.save_checkpoint(&self.optimizer, path)
    }

    pub fn load(&mut self, path: &Path) -> msamp::Result<()> {
        self.handle.load_checkpoint(&mut self.optimizer, path)
    }
}

fn saved(level: OptLevel) -> Result<(Run, tempfile::TempDir, std::path::PathBuf)> {
    let (mut run, folder) = (Run::new(0, level)?, tempfile::tempdir()?);
    let path = folder.path().join("state.safetensors");
    run.train(4)?;
    run.save(&path)?;
    Ok((run, folder, path))
}

#[test]
fn a_checkpoint_loads_at_any_level_and_takes_that_levels_storage() -> Result<()> {
    for (from, to) in PRECISIONS.into_iter().flat_map(|from| PRECISIONS.map(|to| (from, to))) {
        let (native_bytes, (mut original, _folder, path)) =
            (saved(to)?.0.optimizer.state_bytes(), saved(from)?);
        let start = snapshot(&original.varmap);
        original.train(1)?;
        let mut resumed = Run::new(1, to)?;
        resumed.load(&path)?;
        assert_eq!(
            (resumed.optimizer.level(), resumed.optimizer.state_bytes()),
            (to, native_bytes)
        );
        resumed.train(1)?;
        let change = |run: &Run| {
            snapshot(&run.varmap)["b.weight"]
                .iter()
                .zip(&start["b.weight"])
                .map(|(w, start)| w - start)
                .collect::<Vec<_>>()
        };
        let same_layers = (from == OptLevel::O0) == (to == OptLevel::O0);
        let tolerance = if from == to {
            0.0
        } else if same_layers {
            0.06
        } else {
            0.25
        };
        assert!(distance(&change(&resumed), &change(&original)) <= tolerance, "{from} to {to}");
    }
    Ok(())
}

#[test]
fn a_damaged_or_newer_file_is_a_typed_error_that_changes_nothing() -> Result<()> {
    let (_, _folder, path) = saved(OptLevel::O2)?;
    let (good, mut run) = (std::fs::read(&path)?, Run::new(1, OptLevel::O2)?);
    run.train(1)?;
    let before = state_bytes(&run.optimizer)?;
    let mut load = |bytes: &[u8]| std::fs::write(&path, bytes).map(|()| run.load(&path)).unwrap();
    for len in [0, 5, 8, 100, good.len() / 2, good.len() - 1] {
        assert_fails!(load(&good[..len]), Error::CorruptFile { .. });
    }
    assert_fails!(load(&[&good[..], &[0]].concat()), Error::CorruptFile { .. });
    for position in (0..good.len()).step_by(53).chain([good.len() - 1]) {
        let mut altered = good.clone();
        altered[position] ^= 4;
        assert_fails!(
            load(&altered),
            Error::CorruptFile { .. } | Error::Mismatch { .. } | Error::NewerFormat { .. }
        );
    }
    let mut newer = good.clone();
    newer[good.windows(11).position(|window| window == b"\"version\":\"").unwrap() + 11] = b'2';
    assert_fails!(load(&newer), Error::NewerFormat { found: 2, .. });
    run.handle.export(&path)?;
    assert_fails!(run.load(&path), Error::Mismatch { .. });
    assert_fails!(run.load(&path.with_extension("absent")), Error::Io { .. });
    assert_eq!(state_bytes(&run.optimizer)?, before);
    Ok(())
}

#[test]
fn state_follows_names_and_another_model_is_refused() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("state");
    let build = |entries: &[(&str, usize)]| -> Result<(Vec<Var>, LbAdamW)> {
        let vars: Vec<_> = entries.iter().map(|&(_, rows)| variable(9, &[rows, 4])).collect();
        let mut optimizer = LbAdamW::new_lr(vars.clone(), 0.1)?;
        vars.iter()
            .zip(entries)
            .try_for_each(|(var, (name, _))| optimizer.name_variable(var, name))?;
        Ok((vars, optimizer))
    };
    let (vars, mut original) = build(&[("x", 3), ("y", 3)])?;
    original.step(&store(&[(&vars[0], &normal(0, &[3, 4])), (&vars[1], &normal(1, &[3, 4]))]))?;
    original.save_checkpoint(&path)?;

    let (reordered, mut other) = build(&[("y", 3), ("x", 3)])?;
    other.load_checkpoint(&path)?;
    assert_eq!(
        (state_bytes(&other)?, values(&reordered[1])),
        (state_bytes(&original)?, values(&vars[0]))
    );

    for entries in [&[][..], &[("x", 3)], &[("x", 3), ("y", 2)], &[("x", 3), ("y", 3), ("z", 3)]] {
        let mut other = build(entries)?.1;
        let before = state_bytes(&other)?;
        assert_fails!(other.load_checkpoint(&path), Error::Mismatch { .. });
        assert_eq!(state_bytes(&other)?, before);
    }
    let mut l2 =
        Adam::from_varmap(&map_of(&[("x", &vars[0]), ("y", &vars[1])]), Default::default())?;
    assert_fails!(l2.load_checkpoint(&path), Error::Mismatch { name, .. } if name == "adam_w_mode");
    assert_fails!(Adam::new_lr(vars, 0.1)?.save_checkpoint(&path), Error::UnnamedVariable { .. });
    Ok(())
}

#[test]
fn a_save_that_cannot_finish_leaves_the_last_good_file() -> Result<()> {
    let (mut run, _folder, path) = saved(OptLevel::O2)?;
    let good = std::fs::read(&path)?;
    run.train(1)?;
    let other_save = std::fs::File::create(path.with_added_extension("partial"))?;
    other_save.lock()?;
    assert_fails!(run.save(&path), Error::Io { .. });
    other_save.unlock()?;
    run.optimizer.accumulate_rows(
        "table.weight",
        &Tensor::new(&[0u32], CPU)?,
        &normal(0, &[1, 16]),
    )?;
    assert_fails!(run.save(&path), Error::GradientsPending { .. });
    assert_eq!(std::fs::read(&path)?, good);
    run.optimizer.skip_step()?;
    run.save(&path)?;
    assert!(std::fs::read(&path)? != good && !path.with_added_extension("partial").exists());
    Ok(())
}

/// One variable for each encoding of format 1, after two steps on gradients of 1 and 3.
fn fixture_model(second_moment_8bit: bool) -> Result<(VarMap, LbAdamW)> {
    let ones = |dims: &[usize], dtype| Tensor::ones(dims, dtype, CPU);
    let varmap =
        map_of(&[("matrix", &ones(&[2, 300], DType::F16)?), ("vector", &ones(&[3], DType::F32)?)]);
    let mut optimizer = LbAdamW::from_varmap(&varmap, Default::default())?;
    optimizer.configure(|options| {
        (options.f32_master, options.second_moment_8bit) = (true, second_moment_8bit)
    })?;
    Ok((varmap, optimizer))
}

fn constant_step(varmap: &VarMap, optimizer: &mut AnyAdam, gradient: f64) -> Result<()> {
    let mut grads = GradStore::default();
    for var in varmap.all_vars() {
        grads.insert(&var, var.ones_like()?.affine(gradient, 0.0)?);
    }
    Ok(optimizer.step(&grads)?)
}

#[test]
fn an_f32_master_keeps_its_precision_through_a_load_at_another_dtype() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("state");
    // Each step is far below BF16's resolution, so only the masters carry it.
    for (round, dtype) in (1..).zip([DType::BF16, DType::F32, DType::BF16, DType::F32]) {
        let varmap = map_of(&[("w", &Tensor::ones(4, dtype, CPU)?)]);
        let mut optimizer = optimizer_at(&varmap, OptLevel::O0, rate(1e-4))?;
        optimizer.configure(|options| options.f32_master = true)?;
        if round > 1 {
            optimizer.load_checkpoint(&path)?;
        }
        constant_step(&varmap, &mut optimizer, 1.0)?;
        optimizer.save_checkpoint(&path)?;
        assert_near(
            &entry(&varmap, "w"),
            &[if dtype == DType::F32 { 1.0 - 1e-4 * f64::from(round) } else { 1.0 }],
            1e-6,
        );
    }
    Ok(())
}

/// These files are never rewritten: every release must open them.
#[test]
fn the_files_of_format_1_open_whole() -> Result<()> {
    for (name, second_moment_8bit) in [("checkpoint-v1", false), ("checkpoint-v1-8bit", true)] {
        let path =
            Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/data/{name}.safetensors"));
        let (varmap, mut optimizer) = fixture_model(second_moment_8bit)?;
        optimizer.load_checkpoint(&path)?;
        let options = optimizer.options();
        assert_eq!(
            (optimizer.applied_steps(), optimizer.params().lr, options.seed, options.amsgrad),
            (2, 0.1, 7, true)
        );
        assert_eq!(
            (options.schedule, options.max_grad_norm),
            (Some(Schedule::cosine(2, 10)), Some(1e3))
        );
        constant_step(&varmap, &mut optimizer, 0.0)?;
        // With both betas at 0.5, m is 0.5, 1.75 and 0.875, and the peak of v is 0.5, 4.75 and 4.75.
        let moved =
            0.05 + 0.1 * (1.75 / 0.75) / (4.75f64 / 0.75).sqrt() + 0.1 / (4.75f64 / 0.875).sqrt();
        assert_near(&entry(&varmap, "matrix"), &[1.0 - moved], 3e-4);
        assert_near(&entry(&varmap, "vector"), &[1.0 - 2.0 * moved], 1e-6);
    }
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_save_keeps_links_and_modes_and_replaces_only_regular_files() -> Result<()> {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::{PermissionsExt, symlink};
    let (mut run, folder) = (Run::new(0, OptLevel::O2)?, tempfile::tempdir()?);
    let [latest, link, file] =
        ["latest", "store/link", "store/file"].map(|name| folder.path().join(name));
    fs::create_dir(folder.path().join("store"))?;
    symlink("store/link", &latest)?;
    symlink("file", &link)?;
    run.save(&latest)?;
    for (steps, mode) in [(1, 0o600), (2, 0o440)] {
        fs::set_permissions(&file, Permissions::from_mode(mode))?;
        run.train(1)?;
        run.save(&latest)?;
        assert!(latest.is_symlink() && link.is_symlink());
        assert_eq!(fs::metadata(&file)?.permissions().mode() & 0o777, mode);
        run.load(&file)?;
        assert_eq!(run.optimizer.applied_steps(), steps);
    }
    let (socket, circle) = (folder.path().join("socket"), folder.path().join("circle"));
    let _listener = std::os::unix::net::UnixListener::bind(&socket)?;
    symlink("circle", &circle)?;
    for path in [socket, circle] {
        assert_fails!(run.handle.export(&path), Error::Io { .. });
        assert!(!path.is_file());
    }
    Ok(())
}

#[test]
fn variables_of_every_dtype_and_shape_load_as_they_were_saved() -> Result<()> {
    use DType::*;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("state");
    let build = |value: f64| -> Result<(VarMap, AdamW)> {
        let varmap = map_of(&[("trained", &normal(0, &[2]))]);
        let optimizer = AdamW::from_varmap(&varmap, Default::default())?;
        for dtype in [U8, U32, I16, I32, I64, F8E4M3, BF16, F16, F32, F64] {
            for dims in [&[][..], &[3, 0], &[2, 3]] {
                let var = Var::from_tensor(&Tensor::full(value, dims, CPU)?.to_dtype(dtype)?)?;
                varmap.data().lock().unwrap().insert(format!("{dtype:?} {dims:?}"), var);
            }
        }
        Ok((varmap, optimizer))
    };
    let snapshot = |varmap: &VarMap| {
        let entries = varmap.data().lock().unwrap().clone().into_iter();
        entries.map(|(name, var)| (name, values(&var.to_dtype(F32).unwrap()))).collect::<Snapshot>()
    };
    let (saved, optimizer) = build(3.0)?;
    let (loaded, mut other) = build(1.0)?;
    Fp8Model::new(&saved).save_checkpoint(&optimizer, &path)?;
    Fp8Model::new(&loaded).load_checkpoint(&mut other, &path)?;
    assert_eq!(snapshot(&loaded), snapshot(&saved));

    let loaded = build(1.0)?.0;
    Fp8Model::new(&saved).export(&path)?;
    Fp8Model::new(&loaded).load(&path)?;
    assert_eq!(snapshot(&loaded), snapshot(&saved));
    let vb = Pretrained::open(&[&path], &VarMap::new())?.constants(F32, CPU);
    assert_fails!(vb.get((2, 3), "F8E4M3 [2, 3]"), Error::Mismatch { .. });

    Fp8Model::new(&saved).export_as(&path, F64)?;
    let unreadable = map_of(&[("__metadata__", &normal(0, &[2]))]);
    assert_fails!(Fp8Model::new(&unreadable).export(&path), Error::Mismatch { .. });
    Ok(())
}

/// 130,000 variables make such a header. Long names make it sooner.
#[test]
fn a_checkpoint_with_a_header_of_over_100_mb_loads() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (path, name) = (folder.path().join("state"), "x".repeat(26_000_000));
    let varmap = map_of(&[(&name, &normal(0, &[2]))]);
    let mut optimizer = AdamW::from_varmap(&varmap, Default::default())?;
    constant_step(&varmap, &mut optimizer, 1.0)?;
    optimizer.save_checkpoint(&path)?;
    assert!(std::fs::metadata(&path)?.len() > 100_000_000);
    constant_step(&varmap, &mut optimizer, 1.0)?;
    optimizer.load_checkpoint(&path)?;
    assert_eq!(optimizer.applied_steps(), 1);
    Ok(())
}
