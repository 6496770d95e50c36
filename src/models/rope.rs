//! Rotary positions: the frequencies that a config asks for, and the angles of one forward.

use std::f64::consts::TAU;
use std::sync::Mutex;

use candle_core::{DType, Device, Tensor};
use serde_json::{Map, Value};

use super::fields::{optional, refusal, refuse_unsupported, required};
use crate::Result;
use crate::backend::HOST;
use crate::backend::tensors::{rows_at, uploaded};
use crate::nn::Positions;
use crate::sync::lock;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Scaling {
    None,
    Linear { factor: f64 },
    Llama3 { factor: f64, low: f64, high: f64, context: f64 },
}

impl Scaling {
    /// `rope` is the value of the config's `field`.
    fn read(rope: &Value, field: &str) -> Result<Self> {
        let kind: Option<String> = optional(rope, "rope_type")?.or(optional(rope, "type")?);
        match kind.as_deref() {
            None | Some("default") => Ok(Self::None),
            Some("linear") => Ok(Self::Linear { factor: required(rope, "factor")? }),
            Some("llama3") => Ok(Self::Llama3 {
                factor: required(rope, "factor")?,
                low: required(rope, "low_freq_factor")?,
                high: required(rope, "high_freq_factor")?,
                context: required(rope, "original_max_position_embeddings")?,
            }),
            Some(other) => Err(refusal(format!(
                "config.json: `{field}` of type {other} is not supported, only linear and llama3"
            ))),
        }
    }

    fn apply(&self, frequency: f64) -> f64 {
        match *self {
            Self::None => frequency,
            Self::Linear { factor } => frequency / factor,
            Self::Llama3 { factor, low, high, context } => {
                // Waves that turn often within the original context keep their speed; slow ones stretch.
                let turns = context * frequency / TAU;
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
        }
    }
}

/// One way of rotating a head.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rope {
    pub theta: f64,
    pub scaling: Scaling,
}

impl Rope {
    /// That of a config which has one for all its layers.
    pub(super) fn shared(json: &Value) -> Result<Self> {
        // transformers 5 renamed the field, and moved `rope_theta` into it.
        let older = parameters(json, "rope_scaling")?;
        let field = if older.is_empty() { "rope_parameters" } else { "rope_scaling" };
        Self::read(parameters(json, field)?, field, optional(json, "rope_theta")?.unwrap_or(1e4))
    }

    /// From the `parameters` in the config's `field`, which may leave `theta` as it is.
    pub(super) fn read(parameters: Map<String, Value>, field: &str, theta: f64) -> Result<Self> {
        if let Some((kind, _)) = parameters.iter().find(|(_, own)| own.is_object()) {
            return Err(refusal(format!(
                "config.json: `{field}` must be one for all layers, not for {kind}"
            )));
        }
        let rope = &Value::Object(parameters);
        refuse_unsupported(rope)?;
        let theta = optional(rope, "rope_theta")?.unwrap_or(theta);
        let rope = Self { theta, scaling: Scaling::read(rope, field)? };
        if !rope.frequencies(64).iter().all(|frequency| frequency.is_finite()) {
            return Err(refusal(format!("config.json: `rope_theta` or `{field}` is invalid")));
        }
        Ok(rope)
    }

    /// The angle per position, for each pair of a head.
    pub fn frequencies(&self, head_dim: usize) -> Vec<f32> {
        let unscaled = |pair: usize| self.theta.powf(-2.0 * pair as f64 / head_dim as f64);
        (0..head_dim / 2).map(|pair| self.scaling.apply(unscaled(pair)) as f32).collect()
    }
}

/// The object in `field`, or an empty one.
pub(super) fn parameters(json: &Value, field: &str) -> Result<Map<String, Value>> {
    Ok(optional(json, field)?.unwrap_or_default())
}

/// The cosines and sines of the positions that have been used. They are kept, because making them on a
/// GPU may wait for it.
pub(super) struct Rotary {
    /// `[1, head_dim / 2]`.
    frequencies: Tensor,
    tables: Mutex<Option<[Tensor; 2]>>,
}

impl Rotary {
    pub fn new(frequencies: &[f32], device: &Device) -> Result<Self> {
        Ok(Self {
            frequencies: Tensor::new(frequencies, device)?.unsqueeze(0)?,
            tables: Mutex::default(),
        })
    }

    /// The first `count` positions.
    pub fn positions(&self, count: usize) -> Result<Positions> {
        let [cos, sin] = self.tables(count)?;
        Ok(Positions::new().rotary(&cos, &sin))
    }

    /// Those of one run of tokens that are at these `places`.
    pub fn at(&self, places: &[u32]) -> Result<Positions> {
        let [cos, sin] = self.tables(places.iter().max().map_or(0, |&last| last as usize + 1))?;
        let places = uploaded(&Tensor::new(places, &HOST)?, cos.device())?;
        Ok(Positions::new().rotary(&rows_at(&cos, &places)?, &rows_at(&sin, &places)?))
    }

    /// With at least `count` rows.
    fn tables(&self, count: usize) -> Result<[Tensor; 2]> {
        let known = lock(&self.tables).clone().filter(|[cos, _]| cos.dims()[0] >= count);
        if let Some(tables) = known {
            return Ok(tables);
        }
        let places =
            Tensor::arange(0, count.next_power_of_two() as u32, self.frequencies.device())?;
        let angles = places.to_dtype(DType::F32)?.unsqueeze(1)?.broadcast_mul(&self.frequencies)?;
        let tables = [angles.cos()?, angles.sin()?];
        Ok(lock(&self.tables).insert(tables).clone())
    }
}
