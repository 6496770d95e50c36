//! Layers that train in candle as they are, and are wrapped only to honour evaluation mode.

/// Activation functions.
pub mod activation {
    use candle_core::Tensor;
    pub use candle_nn::activation::Activation;

    use crate::nn::wrap::{plain_forward, wrap_layer};

    wrap_layer! {
        /// A ReLU with a learned negative slope.
        PReLU in activation;
        new new(weight: Tensor, is_scalar: bool);
        fn prelu(num_channels: Option<usize>, vs: candle_nn::VarBuilder);
    }
    plain_forward!(PReLU);
}

/// Group normalization.
pub mod group_norm {
    use candle_core::Tensor;

    use crate::nn::wrap::{plain_forward, wrap_layer};

    wrap_layer! {
        /// Normalizes each group of channels.
        GroupNorm in group_norm;
        try_new new(weight: Tensor, bias: Tensor, num_channels: usize, num_groups: usize, eps: f64);
        fn group_norm(num_groups: usize, num_channels: usize, eps: f64, vb: candle_nn::VarBuilder);
    }
    plain_forward!(GroupNorm);
}

/// Recurrent layers.
pub mod rnn {
    use candle_core::{Result, Tensor};
    use candle_nn::VarBuilder;
    pub use candle_nn::rnn::*;

    use crate::nn::wrap::wrap_layer;
    use crate::param::graph::finish;

    wrap_layer! {
        /// A long short-term memory layer.
        LSTM in rnn;
        try_new new(in_dim: usize, hidden_dim: usize, config: LSTMConfig, vb: VarBuilder);
        fn lstm(in_dim: usize, hidden_dim: usize, config: LSTMConfig, vb: VarBuilder);
    }

    wrap_layer! {
        /// A gated recurrent unit.
        GRU in rnn;
        try_new new(in_dim: usize, hidden_dim: usize, config: GRUConfig, vb: VarBuilder);
        fn gru(in_dim: usize, hidden_dim: usize, config: GRUConfig, vb: VarBuilder);
    }

    macro_rules! recurrent {
        ($layer:ty, $state:ident { $($part:ident),+ }) => {
            impl RNN for $layer {
                type State = $state;

                fn zero_state(&self, batch_dim: usize) -> Result<$state> {
                    self.0.zero_state(batch_dim)
                }

                fn step(&self, input: &Tensor, state: &$state) -> Result<$state> {
                    let next = crate::nn::apart(&[input], || self.0.step(input, state))?;
                    Ok($state { $($part: finish(next.$part)),+ })
                }

                fn states_to_tensor(&self, states: &[$state]) -> Result<Tensor> {
                    self.0.states_to_tensor(states)
                }
            }
        };
    }
    recurrent!(LSTM, LSTMState { h, c });
    recurrent!(GRU, GRUState { h });
}
