//! What `scripts/stock_reference.py` stored, and the seeded values that it did not need to.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use candle_core::{Device, Tensor, Var};
use msamp::nn::{self, VarMap};
use serde::Deserialize;

pub const CPU: &Device = &Device::Cpu;

/// Uniform in [-1, 1): SplitMix64, seeded with the name's FNV-1a hash.
pub fn noise(name: &str, shape: &[usize]) -> Result<Tensor> {
    let mut state: u64 = 0xCBF2_9CE4_8422_2325;
    for byte in name.bytes() {
        state = (state ^ u64::from(byte)).wrapping_mul(0x100_0000_01B3);
    }
    let mut values = vec![0f32; shape.iter().product()];
    for value in &mut values {
        state = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let z = (state ^ (state >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        *value = (z >> 40) as f32 / (1 << 23) as f32 - 1.0;
    }
    Ok(Tensor::from_vec(values, shape, CPU)?)
}

#[derive(Deserialize)]
pub struct Variable {
    shape: Vec<usize>,
    centre: f64,
    spread: f64,
    /// Its norm, then its products with noise. PyTorch gave none to a buffer or an unused variable.
    pub gradient: Option<Vec<f64>>,
}

#[derive(Deserialize)]
pub struct Case {
    pub config: serde_json::Value,
    ids: BTreeMap<String, Vec<Vec<u32>>>,
    signals: BTreeMap<String, Vec<usize>>,
    labels: Vec<Option<u32>>,
    pub loss: f64,
    pub variables: BTreeMap<String, Variable>,
    /// In training mode: batch norm's running statistics after one forward, each as a gradient is.
    #[serde(default)]
    pub statistics: BTreeMap<String, Vec<f64>>,
}

pub fn cases() -> Result<BTreeMap<String, Case>> {
    Ok(serde_json::from_str(include_str!("../../data/stock-models.json"))?)
}

impl Case {
    pub fn named(name: &str) -> Result<Self> {
        cases()?.remove(name).with_context(|| format!("no case is named {name}"))
    }

    /// By its keyword in transformers.
    pub fn input(&self, name: &str) -> Result<Tensor> {
        match self.ids.get(name) {
            Some(rows) => Ok(Tensor::new(rows.clone(), CPU)?),
            None => noise(name, self.signals.get(name).with_context(|| format!("no {name}"))?),
        }
    }

    /// All that the model's weights file would hold.
    pub fn weights(&self) -> Result<VarMap> {
        let varmap = VarMap::new();
        for (name, Variable { shape, centre, spread, .. }) in &self.variables {
            let values = noise(name, shape)?.affine(*spread, *centre)?;
            varmap.data().lock().unwrap().insert(name.clone(), Var::from_tensor(&values)?);
        }
        Ok(varmap)
    }

    /// The cross-entropy of `output` over its last dimension.
    pub fn loss_of(&self, output: &Tensor) -> Result<Tensor> {
        const IGNORED: u32 = u32::MAX;
        let labels = self.labels.iter().map(|label| label.unwrap_or(IGNORED));
        let rows = output.reshape((self.labels.len(), ()))?;
        Ok(nn::loss::cross_entropy_ignoring(
            &rows,
            &Tensor::from_iter(labels, CPU)?,
            IGNORED.into(),
        )?)
    }
}
