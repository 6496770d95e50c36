//! Steps, evaluation, saving and seeded runs at the same time, as rayon tasks and on plain threads.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use msamp::nn::RNN;
use msamp::nn::attention::ScaledDotProduct;
use rayon::prelude::*;

use crate::support::*;

type Task<'a> = Box<dyn FnOnce() -> Result<()> + Send + 'a>;

/// Turns a hang into a failure. The limit is far beyond any real run.
fn without_hanging(test: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    let (sender, receiver) = channel();
    std::thread::spawn(move || sender.send(test()));
    match receiver.recv_timeout(Duration::from_secs(240)) {
        Ok(result) => result,
        Err(RecvTimeoutError::Timeout) => panic!("it hangs"),
        Err(RecvTimeoutError::Disconnected) => panic!("it panicked"),
    }
}

#[derive(Clone, Copy, Debug)]
enum Runner {
    Rayon,
    Threads,
    /// The first task on rayon's global pool, which candle uses too, and the rest on plain threads.
    Mixed,
}

const RUNNERS: [Runner; 3] = [Runner::Rayon, Runner::Threads, Runner::Mixed];

impl Runner {
    fn run(self, tasks: Vec<Task>) -> Result<()> {
        if let Self::Rayon = self {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(4).build()?;
            return pool
                .install(|| tasks.into_par_iter().with_max_len(1).try_for_each(|task| task()));
        }
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..)
                .zip(tasks)
                .map(|(index, task)| match self {
                    Self::Mixed if index == 0 => scope.spawn(|| rayon::scope(|_| task())),
                    _ => scope.spawn(task),
                })
                .collect();
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })
    }
}

const WIDTH: usize = 192;

/// Large enough that every kernel, ours and candle's, spreads over threads.
#[derive(Clone)]
struct Model {
    table: nn::Embedding,
    norm: nn::RmsNorm,
    layers: [nn::Linear; 2],
    head: nn::Linear,
}

impl Model {
    fn new(seed: u64, level: OptLevel) -> Result<(Self, VarMap, AnyAdam)> {
        let varmap = VarMap::new();
        let vb = seeded(&varmap, seed);
        let table = nn::embedding(128, WIDTH, vb.pp("table"))?;
        let bias = vb.get(128, "head.bias")?;
        let model = Self {
            head: nn::Linear::new(table.embeddings().clone(), Some(bias)),
            table,
            norm: nn::rms_norm(WIDTH, 1e-5, vb.pp("norm"))?,
            layers: [nn::linear(WIDTH, WIDTH, vb.pp("a"))?, nn::linear(WIDTH, WIDTH, vb.pp("b"))?],
        };
        let optimizer = optimizer_at(&varmap, level, rate(1e-3))?;
        Ok((model, varmap, optimizer))
    }

    fn loss(&self) -> candle_core::Result<Tensor> {
        let ids = Tensor::arange(0u32, 96, CPU)?;
        let mut x = self.table.forward(&ids)?;
        for layer in self.layers.clone() {
            let norm = self.norm.clone();
            x = nn::recompute(&x, move |x| {
                nn::ops::dropout(&layer.forward(&norm.forward(x)?)?, 0.2)
            })?;
        }
        nn::loss::cross_entropy(&self.head.forward(&nn::ops::dropout(&x, 0.1)?)?, &ids)
    }
}

#[test]
fn a_step_beside_evaluation_and_saving_finishes_with_the_bits_of_one_alone() -> Result<()> {
    without_hanging(|| {
        for (level, runner) in [OptLevel::O0, OptLevel::O2]
            .into_iter()
            .flat_map(|level| RUNNERS.map(|runner| (level, runner)))
        {
            let folder = tempfile::tempdir()?;
            let (model, varmap, mut optimizer) = Model::new(0, level)?;
            let (twin, twin_map, mut alone) = Model::new(0, level)?;
            let handle = Fp8Model::new(&varmap);
            for round in 0..12 {
                let grads = nn::isolated(round, || model.loss()?.backward())?;
                let mut tasks: Vec<Task> = vec![Box::new(|| Ok(optimizer.step(&grads)?))];
                for _ in 0..5 {
                    tasks.push(Box::new(|| {
                        assert!(scalar(&nn::no_grad(|| model.loss())?).is_finite());
                        Ok(())
                    }));
                }
                tasks.push(Box::new(|| Ok(handle.export(folder.path().join("weights"))?)));
                // The order decides which task a waiting worker finds.
                tasks.rotate_right(if let Runner::Rayon = runner { round as usize % 7 } else { 0 });
                runner.run(tasks)?;
                alone.step(&nn::isolated(round, || twin.loss()?.backward())?)?;
            }
            assert!(snapshot(&varmap) == snapshot(&twin_map), "{level} on {runner:?}");
        }
        Ok(())
    })
}

#[test]
fn tasks_may_share_a_model_and_take_turns_at_its_optimizer() -> Result<()> {
    without_hanging(|| {
        for (runner, count) in [(Runner::Rayon, 300), (Runner::Threads, 8)] {
            let varmap = VarMap::new();
            let layer = nn::linear(WIDTH, WIDTH, seeded(&varmap, 0))?;
            let optimizer = Mutex::new(optimizer_at(&varmap, OptLevel::O0, rate(1e-3))?);
            let x = normal(0, &[96, WIDTH]);
            let task = || {
                let grads = msamp::backward(&x.apply(&layer)?.apply(&layer)?.sqr()?.mean_all()?)?;
                Ok(optimizer.lock().unwrap().step(&grads)?)
            };
            runner.run((0..count).map(|_| Box::new(task) as Task).collect())?;
            assert_eq!(optimizer.lock().unwrap().applied_steps(), count);
        }
        Ok(())
    })
}

#[test]
fn evaluation_that_never_pauses_does_not_starve_a_step() -> Result<()> {
    without_hanging(|| {
        let (model, _varmap, mut optimizer) = Model::new(0, OptLevel::O2)?;
        let (is_done, x) = (AtomicBool::new(false), normal(0, &[64, WIDTH]));
        let mut tasks: Vec<Task> = vec![Box::new(|| {
            let trained = (0..5).try_for_each(|_| optimizer.backward_step(&model.loss()?));
            is_done.store(true, Ordering::Relaxed);
            Ok(trained?)
        })];
        let evaluate = || {
            while !is_done.load(Ordering::Relaxed) {
                nn::no_grad(|| model.head.forward(&x))?;
            }
            Ok(())
        };
        tasks.extend((0..4).map(|_| Box::new(evaluate) as Task));
        Runner::Threads.run(tasks)
    })
}

/// Compares the checkpoint that each of eight runs ends with, alone and side by side.
fn assert_runs_do_not_meet(run: fn(u64) -> Result<Vec<u8>>) -> Result<()> {
    let alone = (0..8).map(run).collect::<Result<Vec<_>>>()?;
    for runner in RUNNERS {
        let compare = |(seed, expected): (u64, &Vec<u8>)| {
            assert!(run(seed)? == *expected, "seed {seed} on {runner:?}");
            Ok(())
        };
        runner
            .run((0..).zip(&alone).map(|pair| Box::new(move || compare(pair)) as Task).collect())?;
    }
    Ok(())
}

#[test]
fn seeded_runs_side_by_side_end_with_the_bits_that_they_have_alone() -> Result<()> {
    without_hanging(|| {
        assert_runs_do_not_meet(|seed| {
            nn::seed_dropout(seed);
            let (model, _varmap, mut optimizer) = Model::new(seed, PRECISIONS[seed as usize % 3])?;
            for _ in 0..3 {
                optimizer.accumulate(&msamp::backward(&model.loss()?)?)?;
                optimizer.backward_step(&model.loss()?)?;
                nn::no_grad(|| model.loss())?;
            }
            state_bytes(&optimizer)
        })
    })
}

#[test]
fn isolated_runs_may_call_candles_own_parallel_ops() -> Result<()> {
    without_hanging(|| {
        assert_runs_do_not_meet(|seed| {
            nn::isolated(seed, || {
                let (model, _varmap, mut optimizer) = Model::new(seed, OptLevel::O0)?;
                let square = normal(seed, &[WIDTH, WIDTH]);
                for _ in 0..3 {
                    nn::no_grad(|| square.matmul(&square))?;
                    let report = optimizer.step_with_report(&model.loss()?.backward()?)?;
                    assert!(report.missing_gradients.is_empty());
                }
                state_bytes(&optimizer)
            })
        })
    })
}

#[test]
fn evaluation_mode_stays_with_its_own_task() -> Result<()> {
    without_hanging(|| {
        let vb = seeded(&VarMap::new(), 0);
        let lstm = nn::lstm(WIDTH, WIDTH, Default::default(), vb.pp("lstm"))?;
        let gru = nn::gru(WIDTH, WIDTH, Default::default(), vb.pp("gru"))?;
        let (x, probe) = (normal(0, &[64, 2, WIDTH]), variable(1, &[2, 2]));
        let (heads, bias) = (normal(2, &[1, 2, 128, 64]), variable(3, &[128, 128]));
        let evaluate = || -> candle_core::Result<_> {
            lstm.seq(&x)?;
            gru.seq(&x)?;
            let wide = heads.to_dtype(DType::F64)?;
            ScaledDotProduct::new().bias(&bias).forward(&wide, &wide, &wide)
        };
        let task = |index: usize| -> Task {
            let (evaluate, probe) = (&evaluate, &probe);
            Box::new(move || {
                assert!(nn::ops::softmax_last_dim(probe)?.track_op());
                assert!(!index.is_multiple_of(8) || !nn::no_grad(evaluate)?.track_op());
                std::thread::sleep(Duration::from_micros(200));
                Ok(())
            })
        };
        Runner::Rayon.run((0..400).map(task).collect())
    })
}
