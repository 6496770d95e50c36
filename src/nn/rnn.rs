//! Recurrent layers.

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
pub use candle_nn::rnn::*;

use super::derived::refuse_stale;
use super::precision::widened;
use super::twin::Twin;
use super::wrap::wrap_hidden_layer;
use crate::autograd::graph::finish;
use crate::autograd::modes;
use crate::backend::device::product_apart;

wrap_hidden_layer! {
    /// A long short-term memory layer.
    LSTM in rnn
}

wrap_hidden_layer! {
    /// A gated recurrent unit.
    GRU in rnn
}

macro_rules! recurrent {
    ($layer:ident, $function:ident, $config:ty, $state:ident { $($part:ident),+ }) => {
        impl $layer {
            #[doc = concat!("As [`candle_nn::", stringify!($layer), "::new`].")]
            pub fn new(in_dim: usize, hidden_dim: usize, config: $config, vb: VarBuilder) -> Result<Self> {
                let build = move |vb: VarBuilder| candle_nn::$layer::new(in_dim, hidden_dim, config, vb);
                Twin::record(vb, build).map(|(layer, twin)| Self(layer, twin))
            }

            /// The states that `run` gives with candle's layer. One twin serves a whole sequence, so
            /// that the sums over its steps are in F32 too.
            fn states(
                &self,
                (input, state): (&Tensor, &$state),
                run: impl FnOnce(&candle_nn::$layer, &Tensor, &$state) -> Result<Vec<$state>> + Send,
            ) -> Result<Vec<$state>> {
                let input = &self.1.sources.enter(input)?;
                // The larger product of a step, which has at most four gates.
                let width = input.dims().last().max(state.h.dims().last()).copied().unwrap_or(0);
                let size = 4 * state.h.elem_count() * width;
                let states = match self.1.rebuilt()? {
                    Some(wide) => {
                        let (input, state) = (widened(input)?, $state { $($part: widened(&state.$part)?),+ });
                        product_apart(input.device(), size, || run(&wide, &input, &state))?
                    }
                    None => product_apart(input.device(), size, || run(&self.0, input, state))?,
                };
                let is_stale = self.1.sources.have_changed()?;
                let finished = |part: Tensor| {
                    let part = finish(part.to_dtype(input.dtype())?);
                    self.1.sources.count_run(&part);
                    if is_stale { refuse_stale(stringify!($layer), part) } else { Ok(part) }
                };
                states.into_iter().map(|state| Ok($state { $($part: finished(state.$part)?),+ })).collect()
            }
        }

        #[doc = concat!("As [`candle_nn::", stringify!($function), "()`].")]
        pub fn $function(in_dim: usize, hidden_dim: usize, config: $config, vb: VarBuilder) -> Result<$layer> {
            $layer::new(in_dim, hidden_dim, config, vb)
        }

        impl RNN for $layer {
            type State = $state;

            fn zero_state(&self, batch_dim: usize) -> Result<$state> {
                self.0.zero_state(batch_dim)
            }

            fn step(&self, input: &Tensor, state: &$state) -> Result<$state> {
                let step = |layer: &candle_nn::$layer, input: &Tensor, state: &$state| {
                    Ok(vec![layer.step(input, state)?])
                };
                Ok(self.states((input, state), step)?.remove(0))
            }

            fn seq_init(&self, input: &Tensor, init_state: &$state) -> Result<Vec<$state>> {
                let keeps_graph = !modes::current().no_grad;
                self.states((input, init_state), |layer, input, first| {
                    let mut states: Vec<$state> = Vec::new();
                    for position in 0..input.dims3()?.1 {
                        let input = input.get_on_dim(1, position)?.contiguous()?;
                        let next = layer.step(&input, states.last().unwrap_or(first))?;
                        states.push(if keeps_graph { next } else { $state { $($part: next.$part.detach()),+ } });
                    }
                    Ok(states)
                })
            }

            fn states_to_tensor(&self, states: &[$state]) -> Result<Tensor> {
                self.0.states_to_tensor(states)
            }
        }
    };
}
recurrent!(LSTM, lstm, LSTMConfig, LSTMState { h, c });
recurrent!(GRU, gru, GRUConfig, GRUState { h });
