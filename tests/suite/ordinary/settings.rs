//! Settings that must hold, or must be refused.

use std::path::Path;

use super::*;
use crate::processes::{as_child, child, succeed};

fn scheduled(schedule: Schedule) -> Result<(Mlp, LbAdamW)> {
    let (model, varmap) = Mlp::seeded(0)?;
    let mut optimizer = start(&varmap, 0.01)?;
    optimizer.configure(|options| options.schedule = Some(schedule))?;
    Ok((model, optimizer))
}

#[test]
fn options_that_the_program_set_outlast_a_load() -> Result<()> {
    let ((model, mut short), folder) = (scheduled(Schedule::cosine(5, 50))?, tempfile::tempdir()?);
    short.configure(|options| options.seed = 7)?;
    short.set_learning_rate(0.02);
    model.train(&mut short, 0..50)?;
    short.save_checkpoint(folder.path().join("state"))?;

    let (model, mut long) = scheduled(Schedule::cosine(5, 500))?;
    long.configure(|options| options.max_grad_norm = Some(1.0))?;
    long.load_checkpoint(folder.path().join("state"))?;
    model.train(&mut long, 50..60)?;
    assert_eq!((long.options().max_grad_norm, long.options().seed), (Some(1.0), 7));
    let expected = 0.02 * (0.5 + 0.5 * (std::f64::consts::PI * 54.0 / 495.0).cos());
    assert!((long.last_report().unwrap().learning_rate - expected).abs() < 1e-12);
    Ok(())
}

#[test]
fn steps_past_the_end_of_a_schedule_are_refused_after_two() -> Result<()> {
    for schedule in [Schedule::cosine(2, 10), Schedule::linear(0, 10)] {
        let (model, mut optimizer) = scheduled(schedule)?;
        let error = first_error(30, |batch| optimizer.backward_step(&model.loss(batch)?));
        assert!(matches!(error, Some((12, Error::ScheduleEnded { total_steps: 10 }))), "{error:?}");
        optimizer.configure(|options| options.schedule = Some(schedule.with_floor(0.1)))?;
        model.train(&mut optimizer, 0..20)?;
    }
    Ok(())
}

#[test]
fn a_filter_that_matches_nothing_is_refused() -> Result<()> {
    let (_model, varmap) = Mlp::seeded(0)?;
    let (config, typo) = (|| Config::new(OptLevel::O2), |name: &str| name.starts_with("d."));
    for config in [config().freeze(typo), config().exclude(typo)] {
        assert_fails!(initialize_with(&varmap, None, config), Error::NoMatch { names, .. } if names[1] == "a.weight");
    }
    assert_eq!(entry(&varmap, "a.weight").dtype(), DType::F32);
    Ok(())
}

/// Shows what is at least as grave as its level, as `env_logger` does. Its default is `Error`.
struct Logger(log::LevelFilter);

impl log::Log for Logger {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.level() <= self.0
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            eprintln!("logged: {}", record.args());
        }
    }

    fn flush(&self) {}
}

#[test]
fn a_warning_is_seen_once_under_any_logger_unless_our_switch_is_off() -> Result<()> {
    if as_child().is_some() {
        let level = std::env::var("LOGGER_LEVEL")?.parse().unwrap();
        log::set_logger(Box::leak(Box::new(Logger(level)))).unwrap();
        log::set_max_level(level);
        let (model, varmap) = Mlp::seeded(0)?;
        return Ok(start(&varmap, 0.01)?.backward_step(&(model.loss(0)? * f64::NAN)?)?);
    }
    for (level, switch, expected) in
        [("error", "", [1, 0]), ("warn", "", [0, 1]), ("warn", "off", [0, 0])]
    {
        let stderr = succeed(
            child(Path::new("."))?.env("LOGGER_LEVEL", level).env("MSAMP_WARNINGS", switch),
        )?;
        let counts =
            ["msamp: warning: skipped", "logged: skipped"].map(|text| stderr.matches(text).count());
        assert_eq!(counts, expected, "{stderr}");
    }
    Ok(())
}

#[test]
fn a_setting_means_the_same_in_the_config_and_in_the_options() -> Result<()> {
    let start = |change: fn(&mut Options), config: Config| -> Result<_> {
        let (_model, varmap) = Mlp::seeded(0)?;
        let mut adamw = AdamW::from_varmap(&varmap, Default::default())?;
        adamw.configure(change)?;
        let optimizer = initialize_with(&varmap, adamw, config)?.1;
        Ok((entry(&varmap, "a.weight").dtype(), optimizer.options().clone()))
    };
    let config = || Config::new(OptLevel::O2);
    let by_options = start(|options| options.f32_master = true, config())?;
    assert!(by_options.0 == DType::F32 && by_options == start(|_| (), config().f32_master(true))?);
    assert_eq!(
        start(|options| options.f32_master = true, config().f32_master(false))?.0,
        DType::F16
    );
    assert!(start(|_| (), config().factored(true))?.1.factored);
    assert!(!start(|_| (), config().factored(true).factored(false))?.1.factored);
    Ok(())
}
