#!/usr/bin/env bash
# Prints a Rust file in which each `rust` block of the README and the docs is the body of a function, so that the
# compiler finds those that have gone stale. tests/transformers/run.sh compiles it.
set -euo pipefail
cd "$(dirname "$0")/.."

# The imports that the README says every example assumes, and a reader's own types.
cat << 'RUST'
#![allow(unused, clippy::all)]

use candle_core::{DType, Device, Tensor};
use msamp::OptLevel;
use msamp::nn::{self, Module, Optimizer};

struct MyModel(nn::Linear);

impl MyModel {
    fn new(vb: nn::VarBuilder) -> candle_core::Result<Self> {
        nn::linear(1, 1, vb).map(Self)
    }

    fn forward(&self, batch: &Tensor) -> candle_core::Result<Tensor> {
        self.0.forward(batch)
    }

    fn loss(&self, batch: &Tensor) -> candle_core::Result<Tensor> {
        self.forward(batch)?.mean_all()
    }
}

fn main() {}
RUST

# The variables that a block may use without making them.
given='device: Device, varmap: nn::VarMap, vb: nn::VarBuilder, model: MyModel, decoder: msamp::models::Decoder,
    weights: msamp::Pretrained, fp8: msamp::Fp8Model, mut optimizer: msamp::optim::LbAdamW, adamw: nn::AdamW,
    batch: Tensor, micro_batches: Vec<Tensor>, loss: Tensor, ids: Tensor, next_ids: Tensor, prompt: Vec<u32>,
    end_of_text: u32, x: Tensor, cos: Tensor, sin: Tensor, train: fn(u64) -> candle_core::Result<()>'

given=$given awk '
    /^```rust/ {
        place = FILENAME "_line_" FNR
        gsub(/[^A-Za-z0-9]/, "_", place)
        print "\nfn " tolower(place) "(" ENVIRON["given"] ") -> anyhow::Result<()> {"
        inside = 1
        blocks++
        next
    }
    /^```/ && inside { print "Ok(())\n}"; inside = 0 }
    inside
    END { exit !blocks }
' README.md CHANGELOG.md docs/*.md
