//! Builds each decoder, behind one interface.

use anyhow::{Result, bail};
use candle_core::{DType, Tensor};
use candle_transformers::models::*;
use msamp::nn::VarBuilder;
use serde_json::Value;

use crate::fixture::CPU;

#[derive(Clone, Copy)]
pub enum Logits {
    /// `forward_all`.
    All,
    /// `forward` from position 0, which fills the cache.
    Last,
    /// `forward` after this many cached tokens.
    After(usize),
}

pub type Decoder = Box<dyn FnMut(Logits, &Tensor) -> candle_core::Result<Tensor>>;

pub fn parse<T: serde::de::DeserializeOwned>(config: &Value) -> Result<T> {
    Ok(serde_json::from_value(config.clone())?)
}

/// A model that holds its cache. Its `forward` may take an offset.
macro_rules! holding {
    ($model:expr $(, $start:literal)?) => {{
        let mut model = $model?;
        Box::new(move |logits, ids| match logits {
            Logits::All => model.forward_all(ids),
            Logits::Last => model.forward(ids $(, $start)?),
            Logits::After(_cached) => model.forward(ids $(, $start + _cached)?),
        })
    }};
}

/// A model that is passed its cache.
macro_rules! passing {
    ($cache:ty, $config:ident, $model:expr) => {{
        let mut cache = <$cache>::new(true, DType::F32, &$config, CPU)?;
        let model = $model?;
        Box::new(move |logits, ids| match logits {
            Logits::All => model.forward_all(ids, &cache),
            Logits::Last => model.forward(ids, 0, &mut cache),
            Logits::After(cached) => model.forward(ids, cached, &mut cache),
        })
    }};
}

pub fn build(module: &str, config: &Value, vb: VarBuilder) -> Result<Decoder> {
    Ok(match module {
        "based" => holding!(based::Model::new(&parse(config)?, vb), 0),
        "bigcode" => holding!(bigcode::GPTBigCode::load(vb, tiny_bigcode()), 0),
        "chatglm" => holding!(chatglm::Model::new(&tiny_chatglm(), vb)),
        "codegeex4_9b" => holding!(codegeex4_9b::Model::new(&parse(config)?, vb)),
        "deepseek2" => holding!(deepseek2::DeepSeekV2::new(&parse(config)?, vb), 0),
        "falcon" => holding!(falcon::Falcon::load(vb, parse(config)?)),
        "gemma" => holding!(gemma::Model::new(false, &parse(config)?, vb), 0),
        "gemma2" => holding!(gemma2::Model::new(false, &parse(config)?, vb), 0),
        "gemma3" => holding!(gemma3::Model::new(false, &parse(config)?, vb), 0),
        "gemma4" => holding!(gemma4::text::TextModel::new(&parse(config)?, vb), 0),
        "glm4" => holding!(glm4::Model::new(&parse(config)?, vb)),
        "glm4_new" => holding!(glm4_new::ModelForCausalLM::new(&parse(config)?, vb), 0),
        "granite" => {
            let config = parse::<granite::GraniteConfig>(config)?.into_config(false);
            passing!(granite::Cache, config, granite::Granite::load(vb, &config))
        }
        "granitemoehybrid" => {
            use granitemoehybrid::*;
            let config = parse::<GraniteMoeHybridConfig>(config)?.into_config(false);
            passing!(GraniteMoeHybridCache, config, GraniteMoeHybrid::load(vb, &config))
        }
        "helium" => holding!(helium::Model::new(&parse(config)?, vb), 0),
        "lfm2" => {
            let config = parse::<lfm2::Lfm2Config>(config)?.into_config(false);
            passing!(lfm2::Cache, config, lfm2::Model::new(&config, vb))
        }
        "llama" => {
            let config = parse::<llama::LlamaConfig>(config)?.into_config(false);
            passing!(llama::Cache, config, llama::Llama::load(vb, &config))
        }
        "mistral" => holding!(mistral::Model::new(&parse(config)?, vb), 0),
        "mixformer" => {
            holding!(mixformer::MixFormerSequentialForCausalLM::new(&parse(config)?, vb))
        }
        "mixtral" => holding!(mixtral::Model::new(&parse(config)?, vb), 0),
        "olmo" => holding!(olmo::Model::new(&parse(config)?, vb), 0),
        "olmo2" => holding!(olmo2::Model::new(&parse(config)?, vb), 0),
        "phi" => holding!(phi::Model::new(&parse(config)?, vb)),
        "phi3" => holding!(phi3::Model::new(&parse(config)?, vb), 0),
        "qwen2" => holding!(qwen2::ModelForCausalLM::new(&parse(config)?, vb), 0),
        "qwen2_moe" => holding!(qwen2_moe::Model::new(&parse(config)?, vb), 0),
        "qwen3" => holding!(qwen3::ModelForCausalLM::new(&parse(config)?, vb), 0),
        "qwen3_moe" => holding!(qwen3_moe::ModelForCausalLM::new(&parse(config)?, vb), 0),
        "recurrent_gemma" => holding!(recurrent_gemma::Model::new(&parse(config)?, vb), 0),
        "smollm3" => holding!(smol::smollm3::ModelForCausalLM::new(&parse(config)?, vb), 0),
        "stable_lm" => holding!(stable_lm::Model::new(&parse(config)?, vb), 0),
        "starcoder2" => holding!(starcoder2::Model::new(&parse(config)?, vb), 0),
        "voxtral_llama" => {
            use voxtral::voxtral_llama::*;
            let config = parse(config)?;
            passing!(VoxtralLlamaCache, config, VoxtralLlama::load(vb, &config))
        }
        _ => bail!("{module} is no decoder"),
    })
}

// These two configs cannot be read from JSON.

fn tiny_bigcode() -> bigcode::Config {
    bigcode::Config {
        vocab_size: 24,
        max_position_embeddings: 16,
        num_hidden_layers: 2,
        hidden_size: 32,
        n_inner: None,
        num_attention_heads: 4,
        ..bigcode::Config::starcoder()
    }
}

fn tiny_chatglm() -> chatglm::Config {
    chatglm::Config {
        num_layers: 2,
        padded_vocab_size: 24,
        hidden_size: 32,
        ffn_hidden_size: 48,
        kv_channels: 8,
        num_attention_heads: 4,
        seq_length: 16,
        ..chatglm::Config::glm3_6b()
    }
}
