//! From a prompt's tokens to an answer's text, as the model's generation config asks.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use msamp::models::{Cache, Decoder, DecoderConfig, Generation};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::chat::ChatTemplate;
use crate::console::note;
use crate::model::Model;
use crate::vocabulary::Vocabulary;

/// Settings of transformers' that change its choice of tokens, each with the value at which it does not.
const NOT_FOLLOWED: [(&str, f64); 9] = [
    ("num_beams", 1.0),
    ("typical_p", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("guidance_scale", 1.0),
    ("penalty_alpha", 0.0),
    ("sequence_bias", 0.0),
    ("forced_eos_token_id", -1.0),
    ("exponential_decay_length_penalty", 0.0),
];

/// What the generation config says, other than how to draw.
pub struct Rules {
    pub config: Value,
    pub generation: Generation,
    pub stop_tokens: Vec<u32>,
    pub stop_strings: Vec<String>,
    min_new_tokens: usize,
    /// Counts the prompt too.
    min_length: usize,
}

pub struct Answer {
    pub text: String,
    pub tokens: usize,
    /// Whether it ended by itself.
    pub has_stopped: bool,
}

fn setting<T: DeserializeOwned + Default>(config: &Value, name: &str) -> Result<T> {
    let value: Option<T> = serde_json::from_value(config[name].clone())
        .with_context(|| format!("`{name}` of the generation config is invalid"))?;
    Ok(value.unwrap_or_default())
}

impl Rules {
    /// They take the likeliest token that is allowed.
    pub fn of(
        model: &Model,
        vocabulary: &Vocabulary,
        template: Option<&ChatTemplate>,
    ) -> Result<Self> {
        let (config, stop_tokens) =
            (model.generation_config()?, model.stop_tokens(vocabulary, template)?);
        let is_known = |id: &u32| (*id as usize) < model.config.vocab_size();
        let tokens = |name| {
            Ok::<_, anyhow::Error>(setting::<Vec<u32>>(&config, name)?.into_iter().filter(is_known))
        };
        let mut banned: Vec<Vec<u32>> = setting(&config, "bad_words_ids")?;
        // As in transformers, a stop token is no bad word.
        banned.retain(|word| {
            word.iter().all(is_known) && !matches!(word[..], [only] if stop_tokens.contains(&only))
        });
        banned.extend(tokens("suppress_tokens")?.map(|id| vec![id]));
        let generation = Generation::new(usize::MAX)
            .stop_tokens(stop_tokens.iter().copied())
            .ban(banned)
            .ban_first(tokens("begin_suppress_tokens")?)
            .no_repeat_ngram_size(setting(&config, "no_repeat_ngram_size")?)
            .repetition_penalty(
                setting::<Option<f64>>(&config, "repetition_penalty")?.unwrap_or(1.0),
            )
            .min_p(setting(&config, "min_p")?);
        generation
            .validate(model.config.vocab_size())
            .context("the generation config is invalid")?;
        let mut stop_strings = match &config["stop_strings"] {
            Value::String(only) => vec![only.clone()],
            _ => setting(&config, "stop_strings")?,
        };
        stop_strings.retain(|text| !text.is_empty());
        let (min_new_tokens, min_length) =
            (setting(&config, "min_new_tokens")?, setting(&config, "min_length")?);
        Ok(Self { config, generation, stop_tokens, stop_strings, min_new_tokens, min_length })
    }

    pub fn warn_of_what_is_not_followed(&self) {
        for (name, neutral) in NOT_FOLLOWED {
            if !self.config[name].is_null() && self.config[name].as_f64() != Some(neutral) {
                note!(
                    "warning: msamp cannot follow `{name}` of the generation config, so transformers may answer otherwise"
                );
            }
        }
    }

    /// The text of an answer as the data have it, up to where generating it would stop.
    pub fn expected_text(&self, ids: &[u32], vocabulary: &Vocabulary) -> Result<String> {
        vocabulary.decode(ids.split(|id| self.stop_tokens.contains(id)).next().unwrap_or_default())
    }
}

/// Prompts that are answered at a time, unless a flag says otherwise.
pub const USUAL_BATCH: usize = 16;

/// A prompt, and the settings of its answer.
pub struct Request {
    prompt: Vec<u32>,
    generation: Generation,
    most: usize,
}

impl Request {
    /// For at most `most` tokens, and no more than the model's context holds.
    pub fn new(
        rules: &Rules,
        config: &DecoderConfig,
        prompt: Vec<u32>,
        most: usize,
    ) -> Result<Self> {
        let (length, context) = (prompt.len(), config.max_position_embeddings());
        ensure!(length > 0, "the prompt has no tokens");
        ensure!(
            length <= context,
            "the prompt has {length} tokens, and the model was made for {context}"
        );
        let most = most.min((context - length).max(1));
        let least = rules.min_new_tokens.max(rules.min_length.saturating_sub(length));
        let generation = rules.generation.clone().min_new_tokens(least).max_new_tokens(most);
        Ok(Self { prompt, generation, most })
    }

    pub fn seed(self, seed: u64) -> Self {
        Self { generation: self.generation.seed(seed), ..self }
    }
}

#[derive(Clone, Copy)]
pub struct Answerer<'a> {
    pub decoder: &'a Decoder,
    pub vocabulary: &'a Vocabulary,
    pub rules: &'a Rules,
    /// Whether an answer goes on from its prompt's text, and so keeps a space before its first word.
    pub continues: bool,
}

impl<'a> Answerer<'a> {
    /// `show` is given the text as it comes, and ends the answer by returning `false`.
    pub fn answer(
        self,
        request: &Request,
        cache: &mut Cache,
        mut show: impl FnMut(&str) -> bool,
    ) -> Result<Answer> {
        let mut draft = self.draft()?;
        for id in self.decoder.stream(&request.prompt, &request.generation, cache)? {
            if !show(&draft.push(id?)?) || draft.answer.has_stopped {
                return Ok(draft.answer);
            }
        }
        show(&draft.end(request)?);
        Ok(draft.answer)
    }

    /// Answers `batch` requests at a time. `take` is given each answer with its index, in the order of the
    /// requests, and gives up the rest by returning `false`.
    pub fn answer_all(
        self,
        requests: &[Request],
        batch: usize,
        mut take: impl FnMut(usize, Answer) -> Result<bool>,
    ) -> Result<()> {
        let prompts = requests.iter().map(|request| (&request.prompt[..], &request.generation));
        let mut stream = self.decoder.stream_batch(prompts)?.with_rows(batch)?;
        let (mut drafts, mut finished, mut next) = (HashMap::new(), HashMap::new(), 0);
        while let Some((index, id)) = stream.next().transpose()? {
            let mut draft = drafts.remove(&index).map_or_else(|| self.draft(), Ok)?;
            match id {
                Some(id) => draft.push(id)?,
                None => draft.end(&requests[index])?,
            };
            if id.is_some() && !draft.answer.has_stopped {
                drafts.insert(index, draft);
                continue;
            }
            stream.cancel(index);
            finished.insert(index, draft.answer);
            while let Some(answer) = finished.remove(&next) {
                if !take(next, answer)? {
                    return Ok(());
                }
                next += 1;
            }
        }
        Ok(())
    }

    fn draft(self) -> Result<Draft<'a>> {
        let answer = Answer { text: String::new(), tokens: 0, has_stopped: false };
        Ok(Draft {
            answer,
            speller: Speller::new(self.vocabulary, self.continues)?,
            rules: self.rules,
        })
    }
}

/// An answer that is being written. Its methods return the text that they add.
struct Draft<'a> {
    answer: Answer,
    speller: Speller<'a>,
    rules: &'a Rules,
}

impl Draft<'_> {
    fn push(&mut self, id: u32) -> Result<String> {
        let (part, answer) = (self.speller.push(id)?, &mut self.answer);
        answer.text += &part;
        answer.tokens += 1;
        answer.has_stopped = self.rules.stop_strings.iter().any(|stop| answer.text.contains(stop));
        Ok(part)
    }

    /// No more tokens come.
    fn end(&mut self, request: &Request) -> Result<String> {
        self.answer.has_stopped = self.answer.tokens < request.most;
        let mut rest = self.speller.pending()?;
        // A cut may fall inside a character.
        if !self.answer.has_stopped {
            rest.truncate(rest.trim_end_matches(char::REPLACEMENT_CHARACTER).len());
        }
        self.answer.text += &rest;
        Ok(rest)
    }
}

/// Turns tokens into text as they come, and holds back a character until all its bytes are there.
///
/// The tokenizer's own stream decodes earlier tokens again. One stray byte then turns the bytes before it into
/// `U+FFFD` as well, and the stream fails.
struct Speller<'a> {
    vocabulary: &'a Vocabulary,
    /// A whole word. Decoding after it keeps the space that some decoders drop from the start of a text.
    anchor: Vec<u32>,
    has_begun: bool,
    pending: Vec<u32>,
}

impl<'a> Speller<'a> {
    fn new(vocabulary: &'a Vocabulary, has_begun: bool) -> Result<Self> {
        let anchor = vocabulary.encode("a")?.get_ids().to_vec();
        Ok(Self { vocabulary, anchor, has_begun, pending: Vec::new() })
    }

    fn pending(&self) -> Result<String> {
        let anchor = if self.has_begun { &self.anchor[..] } else { &[] };
        let text = self.vocabulary.decode(&[anchor, &self.pending].concat())?;
        match text.strip_prefix(&self.vocabulary.decode(anchor)?) {
            Some(rest) => Ok(rest.to_owned()),
            None => self.vocabulary.decode(&self.pending),
        }
    }

    fn push(&mut self, id: u32) -> Result<String> {
        self.pending.push(id);
        let text = self.pending()?;
        if text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.pending.clear();
        self.has_begun = true;
        Ok(text)
    }
}
