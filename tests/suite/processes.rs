//! What only a second process can show. Each test runs itself again as that process.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::checkpoints::Run;
use crate::support::*;

const FOLDER: &str = "MSAMP_TEST_FOLDER";

/// The folder to work in, if this is the second process.
pub fn as_child() -> Option<PathBuf> {
    std::env::var_os(FOLDER).map(PathBuf::from)
}

/// The calling test, as a process of its own. The harness names each test's thread after it.
pub fn child(folder: &Path) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    let test = std::thread::current().name().unwrap().to_owned();
    command.args(["--exact", &test, "--nocapture"]).env(FOLDER, folder);
    Ok(command)
}

/// [`child`] after a line of shell.
#[cfg(unix)]
fn child_after(line: &str, folder: &Path) -> Result<Command> {
    let (inner, mut outer) = (child(folder)?, Command::new("sh"));
    outer.args(["-c", &format!("{line}; exec \"$@\""), "sh"]).env(FOLDER, folder);
    outer.arg(inner.get_program()).args(inner.get_args());
    Ok(outer)
}

/// Runs `work` in a second process. The first gets what that wrote to stderr.
pub fn stderr_of(work: impl FnOnce() -> Result<()>) -> Result<Option<String>> {
    match as_child() {
        Some(_) => work().map(|()| None),
        None => succeed(&mut child(Path::new("."))?).map(Some),
    }
}

/// What the child wrote to stderr.
pub fn succeed(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    let stderr = String::from_utf8(output.stderr)?;
    assert!(
        output.status.success() && String::from_utf8(output.stdout)?.contains("1 passed"),
        "{stderr}"
    );
    Ok(stderr)
}

#[test]
fn a_run_resumed_in_a_new_process_ends_with_the_same_bits() -> Result<()> {
    if let Some(folder) = as_child() {
        return PRECISIONS.into_iter().try_for_each(|level| {
            let (mut run, path) = (Run::new(1, level)?, folder.join(level.to_string()));
            run.load(&path)?;
            run.train(10)?;
            Ok(run.save(&path)?)
        });
    }
    let folder = tempfile::tempdir()?;
    let path = |level: OptLevel, suffix: &str| folder.path().join(format!("{level}{suffix}"));
    for level in PRECISIONS {
        let mut run = Run::new(0, level)?;
        for suffix in ["", "-alone"] {
            run.train(10)?;
            run.save(&path(level, suffix))?;
        }
    }
    succeed(child(folder.path())?.env("RAYON_NUM_THREADS", "3"))?;
    for level in PRECISIONS {
        assert!(
            std::fs::read(path(level, ""))? == std::fs::read(path(level, "-alone"))?,
            "{level}"
        );
    }
    Ok(())
}

#[test]
fn a_kill_during_a_save_leaves_a_whole_checkpoint() -> Result<()> {
    let mut run = Run::new(0, OptLevel::O2)?;
    if let Some(folder) = as_child() {
        run.train(1)?;
        return (0..100_000).try_for_each(|_| Ok(run.save(&folder.join("state"))?));
    }
    for round in 0..5 {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("state");
        let mut saver = child(folder.path())?.stdout(Stdio::null()).spawn()?;
        while !path.exists() {
            assert!(saver.try_wait()?.is_none());
            std::thread::yield_now();
        }
        std::thread::sleep(std::time::Duration::from_micros(700 * round));
        saver.kill()?;
        saver.wait()?;
        run.load(&path)?;
        assert_eq!(run.optimizer.applied_steps(), 1);
    }
    Ok(())
}

#[test]
fn every_load_finds_a_whole_checkpoint_while_several_processes_save() -> Result<()> {
    let mut run = Run::new(0, OptLevel::O2)?;
    run.train(1)?;
    if let Some(folder) = as_child() {
        for _ in 0..150 {
            match run.save(&folder.join("state")) {
                Err(Error::Io { error, .. }) if error.kind() == ErrorKind::ResourceBusy => {}
                saved => saved?,
            }
        }
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("state");
    run.save(&path)?;
    let savers = (0..3).map(|_| Ok(child(folder.path())?.stdout(Stdio::null()).spawn()?));
    for mut saver in savers.collect::<Result<Vec<_>>>()? {
        while saver.try_wait()?.is_none() {
            run.load(&path)?;
        }
        assert!(saver.wait()?.success());
    }
    assert_eq!(std::fs::read_dir(folder.path())?.count(), 1);
    Ok(())
}

/// A limit on the size of files fails a write part of the way through, as a full disk does.
#[cfg(unix)]
#[test]
fn a_full_disk_leaves_the_last_good_checkpoint() -> Result<()> {
    let mut run = Run::new(0, OptLevel::O2)?;
    if let Some(folder) = as_child() {
        run.train(1)?;
        assert_fails!(run.save(&folder.join("state")), Error::Io { .. });
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    run.save(&folder.path().join("state"))?;
    let good = std::fs::read(folder.path().join("state"))?;
    succeed(&mut child_after("trap '' XFSZ; ulimit -f 8", folder.path())?)?;
    assert!(
        std::fs::read(folder.path().join("state"))? == good
            && std::fs::read_dir(folder.path())?.count() == 1
    );
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn training_fits_a_limited_address_space() -> Result<()> {
    if as_child().is_some() {
        let mut run = Run::new(0, OptLevel::O2)?;
        run.train(3)?;
        assert_eq!(run.optimizer.applied_steps(), 3);
        return Ok(());
    }
    succeed(child_after("ulimit -v 500000", Path::new("."))?.env("RAYON_NUM_THREADS", "2"))
        .map(drop)
}

#[test]
fn the_environment_picks_the_kernels_or_is_refused() -> Result<()> {
    if as_child().is_some() {
        let (_model, varmap) = Mlp::seeded(0)?;
        eprintln!(
            "{:?}",
            initialize(&varmap, None, OptLevel::O2).map(|(handle, _)| handle.report().gemm)
        );
        return Ok(());
    }
    let with = |value| succeed(child(Path::new("."))?.env("MSAMP_KERNELS", value));
    assert!(with("portable")?.contains("Ok(\"f32, portable\")"));
    assert!(with("avx9")?.contains("Err(InvalidArgument { name: \"MSAMP_KERNELS\""));
    Ok(())
}
