//! Counts what a rank sends in a step and holds between steps. `benches/distributed.py` starts it
//! under mpirun, and it prints the worst rank's figures as JSON.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use msamp::OptLevel;
use msamp::distributed::{Collective, DataParallel, FsdpAdamW, Mpi};
use msamp::nn::{self, Module, Optimizer};
use msamp::optim::AnyAdam;
use peak_alloc::PeakAlloc;
use serde_json::{Value, json};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const LAYERS: usize = 16;
const WIDTH: usize = 1024;

struct Counting {
    world: Arc<Mpi>,
    sent: AtomicUsize,
}

impl Collective for Counting {
    fn rank(&self) -> usize {
        self.world.rank()
    }

    fn world_size(&self) -> usize {
        self.world.world_size()
    }

    fn exchange(&self, outgoing: &[Tensor]) -> msamp::Result<Vec<Tensor>> {
        let to_others = outgoing.iter().enumerate().filter(|&(rank, _)| rank != self.rank());
        // The transport announces each message with two words.
        self.sent.fetch_add(
            to_others.map(|(_, bytes)| bytes.elem_count() + 16).sum(),
            Ordering::Relaxed,
        );
        self.world.exchange(outgoing)
    }
}

/// Bytes for each Linear weight.
fn measure(world: &Arc<Mpi>, sharded: bool) -> Result<Value> {
    let ranks = Arc::new(Counting { world: world.clone(), sent: 0.into() });
    let before = HEAP.current_usage();
    let varmap = nn::VarMap::new();
    let vb = nn::seeded_var_builder(&varmap, 0, DType::F32, &Device::Cpu);
    let model = (0..LAYERS).try_fold(nn::seq(), |model, index| {
        nn::linear(WIDTH, WIDTH, vb.pp(index)).map(|layer| model.add(layer))
    })?;
    let (_, optimizer) = msamp::initialize(&varmap, None, OptLevel::O2)?;
    let mut optimizer: AnyAdam = match sharded {
        true => FsdpAdamW::wrap(optimizer, &varmap, ranks.clone())?.into(),
        false => DataParallel::wrap(optimizer, &varmap, ranks.clone())?.into(),
    };
    for _ in 0..2 {
        ranks.sent.store(0, Ordering::Relaxed);
        let x = Tensor::randn(0f32, 1.0, (8, WIDTH), &Device::Cpu)?;
        optimizer.backward_step(&model.forward(&x)?.sqr()?.mean_all()?)?;
    }
    let worst = |own: usize| -> Result<f64> {
        let all = world.all_gather(&own.to_le_bytes())?;
        let counts = all.iter().map(|bytes| Ok(usize::from_le_bytes(bytes[..].try_into()?)));
        let largest = counts.collect::<Result<Vec<_>>>()?.into_iter().max().unwrap_or(0);
        Ok(largest as f64 / (LAYERS * WIDTH * WIDTH) as f64)
    };
    let (held, sent) = (HEAP.current_usage() - before, ranks.sent.load(Ordering::Relaxed));
    Ok(json!({ "held": worst(held)?, "sent": worst(sent)? }))
}

fn main() -> Result<()> {
    let world = Mpi::start()?;
    let figures =
        json!({ "replicated": measure(&world, false)?, "sharded": measure(&world, true)? });
    if world.rank() == 0 {
        println!("{figures}");
    }
    Ok(())
}
