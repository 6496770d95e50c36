//! The Adam update of all parameters, in one launch for each kernel.

use bytemuck::Zeroable;
use candle_core::{DType, Device, Tensor};

use super::jobs::{Factored, Gradient, Job, Table, require_grid};
use super::{DeviceBlocks, Path, Paths, RUN, THREADS, address, launch, output};
use crate::error::Result;
use crate::fp8::{BLOCK, Grid, NoiseKey};
use crate::kernels::adam::{Coefficients, DIRECT_MULTIPLE, is_direct, strip_height};

/// One variable's step; see `AdamStep`.
pub(super) struct Update {
    pub gradient: Gradient,
    pub weight: DeviceBlocks,
    pub first: Option<DeviceBlocks>,
    /// Either this or `means` is given.
    pub second: Option<DeviceBlocks>,
    pub means: Option<Means>,
    pub peak: Option<DeviceBlocks>,
    pub master: Option<DeviceBlocks>,
    pub coefficients: Coefficients,
    pub noise: NoiseKey,
    pub lazy: bool,
}

/// A factored second moment.
pub(super) struct Means {
    rows: DeviceBlocks,
    columns: DeviceBlocks,
    /// A row of column sums for each strip.
    scratch: Tensor,
    limit: f32,
}

impl Means {
    /// `rows` and `columns` are F32.
    pub fn new(grid: Grid, rows: DeviceBlocks, columns: DeviceBlocks, limit: f32) -> Result<Self> {
        require_grid(rows.grid, Grid { cols: 1, ..grid })?;
        require_grid(columns.grid, Grid { rows: 1, ..grid })?;
        let dims = [grid.rows.div_ceil(strip_height(grid)), grid.cols];
        Ok(Self { scratch: output(rows.device(), DType::F32, &dims)?, rows, columns, limit })
    }

    fn entry(&self, grid: Grid, device: &Device) -> Result<Factored> {
        Ok(Factored {
            rows: address(&self.rows.values, device)?,
            columns: address(&self.columns.values, device)?,
            scratch: address(&self.scratch, device)?,
            height: grid.rows as u64,
            strip_height: strip_height(grid) as u64,
            limit: self.limit,
            padding: 0.0,
        })
    }
}

impl Update {
    /// Whether the CPU would take its tuned path.
    fn is_direct(&self) -> bool {
        let Self { gradient, weight, first, second, peak: None, master: None, .. } = self else {
            return false;
        };
        let ([only], None) = (&gradient.dense[..], &gradient.rows) else { return false };
        let moments = [first, second].map(|own| Some(own.as_ref()?.encoding));
        is_direct([only.encoding, weight.encoding], moments)
    }
}

/// Sets `gate`, one U32, if a value of the F64 vector `norms` is not finite.
pub(super) fn shut_unless_finite(gate: &Tensor, norms: &Tensor) -> Result<()> {
    let count = norms.elem_count();
    // SAFETY: there are `count` norms and one gate.
    unsafe { launch(gate.device(), "shut_gate", count, &[norms, &count, gate]) }
}

/// Returns the three counts of `adam::Limited` for each update, as an I64 vector on the device. Nothing
/// changes if `gate` is set when the kernels run.
pub(super) fn apply(device: &Device, updates: &[Update], gate: Option<&Tensor>) -> Result<Tensor> {
    const KERNELS: [&str; 4] = ["adam_usual", "adam", "adam_factored_usual", "adam_factored"];
    let limited = Tensor::zeros(3 * updates.len(), DType::I64, device)?;
    let (mut squares, mut tables) = (Table::new(device), KERNELS.map(|_| Table::new(device)));
    let has_usual = Paths::of(device)?.has(Path::UsualAdam);
    for (index, update) in updates.iter().enumerate() {
        let Update { gradient, weight, first, second, means, peak, master, .. } = update;
        let (grid, mut job) = (gradient.grid, Job::zeroed());
        (job.noise, job.coefficients) = (update.noise.bits(), update.coefficients);
        job.folds = update.is_direct().into();
        job.limited = address(&limited.narrow(0, 3 * index, 3)?, device)?;
        job.gate = gate.map_or(Ok(0), |gate| address(gate, device))?;
        // In the order of the kernel's fields.
        let arrays =
            [Some(weight), master.as_ref(), first.as_ref(), second.as_ref(), peak.as_ref()];
        for (entry, array) in job.arrays.iter_mut().zip(arrays) {
            if let Some(array) = array {
                *entry = squares.array(array, grid)?;
            }
        }
        if let Some(means) = means.as_ref().filter(|_| grid.len() > 0) {
            job.factored = means.entry(grid, device)?;
            let teams = grid.rows + means.scratch.dim(0)? * grid.blocks_per_row();
            let groups = (teams * BLOCK / RUN).div_ceil(THREADS);
            squares.add_in_groups(gradient, update.lazy, job, |_| groups)?;
        }
        let is_usual = update.is_direct()
            && has_usual
            && grid.cols.is_multiple_of(DIRECT_MULTIPLE)
            && job.arrays.iter().all(|array| array.values.is_multiple_of(16))
            && job.factored.scratch.is_multiple_of(16)
            && address(&gradient.dense[0].values, device)?.is_multiple_of(16);
        let kernel = 2 * usize::from(means.is_some()) + usize::from(!is_usual);
        tables[kernel].add(gradient, update.lazy, job)?;
    }
    // SAFETY: each job has its weight, its counts and the second moment that its kernel uses, and the
    // usual ones have the encodings and the alignment that their kernels assume.
    unsafe {
        squares.run("factored_squares", Some("factored_columns"))?;
        tables.into_iter().zip(KERNELS).try_for_each(|(table, kernel)| table.run(kernel, None))
    }?;
    Ok(limited)
}
