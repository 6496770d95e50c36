//! `msamp generate`: an answer to a prompt, or a chat.

use std::io::{IsTerminal, Write, stdin, stdout};

use anyhow::{Context, Result, ensure};
use msamp::models::Cache;

use super::answering::{Answerer, Rules};
use super::chat::{ChatTemplate, Conversation, NO_TEMPLATE, Sources, message};
use super::console::{note, printable};
use super::device::open_device;
use super::flags::{count, device, dtype, non_negative, positive};
use super::format::Format;
use super::model::ModelFlags;

const MAX_TOKENS: usize = 512;

/// Answers a prompt, or chats, with one turn on each line of the input
#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// What to answer [default: chat until the input ends]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The chat's system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Continue the text as it is, with no chat template, as for a model that has none
    #[arg(long, conflicts_with_all = ["system", "chat_template"])]
    raw: bool,
    /// chatml, plain, none, a Jinja file, or another model [default: the model's]
    #[arg(long, value_name = "TEMPLATE")]
    chat_template: Option<String>,
    /// The most tokens in an answer [default: the generation config's max_new_tokens, or 512]
    #[arg(long, value_name = "N", value_parser = count)]
    max_tokens: Option<usize>,
    /// cpu, cuda or cuda:N
    #[arg(long, value_name = "DEVICE", default_value = "cpu", value_parser = device)]
    device: String,
    /// f32, or bf16 for half the memory
    #[arg(long, value_name = "DTYPE", default_value = "f32", value_parser = dtype)]
    dtype: String,
    #[command(flatten)]
    sampling: Sampling,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (the defaults are those of the model's generation config)")]
struct Sampling {
    /// 0 takes the most likely token
    #[arg(long, value_name = "T", value_parser = non_negative)]
    temperature: Option<f64>,
    /// Draw from the K most likely tokens
    #[arg(long, value_name = "K", value_parser = count)]
    top_k: Option<usize>,
    /// Draw from the fewest tokens whose probabilities come to P
    #[arg(long, value_name = "P", value_parser = positive)]
    top_p: Option<f64>,
    /// Draw from the tokens that are at least P times as likely as the likeliest
    #[arg(long, value_name = "P", value_parser = non_negative)]
    min_p: Option<f64>,
    /// Above 1, makes tokens that have been seen less likely
    #[arg(long, value_name = "X", value_parser = positive)]
    repetition_penalty: Option<f64>,
    /// Draw the tokens, in a way that can be repeated
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl Sampling {
    /// A flag that only a draw reads turns drawing on.
    fn apply(&self, Rules { generation, config, .. }: &mut Rules) -> Result<()> {
        let asks_to_draw =
            self.top_k.is_some() || self.top_p.or(self.min_p).is_some() || self.seed.is_some();
        ensure!(
            !(asks_to_draw && self.temperature == Some(0.0)),
            "--temperature 0 draws nothing, so it cannot go with --top-k, --top-p, --min-p or --seed"
        );
        let own = |name: &str| config[name].as_f64();
        let draws = asks_to_draw || config["do_sample"] == true;
        let usual =
            if draws { own("temperature").filter(|&own| own > 0.0).unwrap_or(1.0) } else { 0.0 };
        let top_k =
            self.top_k.unwrap_or(config["top_k"].as_i64().map_or(50, |own| own.max(0) as usize));
        *generation = (generation.clone())
            .temperature(self.temperature.unwrap_or(usual))
            .top_k(if top_k == 0 { usize::MAX } else { top_k })
            .top_p(self.top_p.or(own("top_p")).unwrap_or(1.0))
            .min_p(self.min_p.or(own("min_p")).unwrap_or(0.0))
            .repetition_penalty(
                self.repetition_penalty.or(own("repetition_penalty")).unwrap_or(1.0),
            )
            .seed(self.seed.unwrap_or_else(rand::random));
        Ok(())
    }
}

struct Session<'a> {
    answerer: Answerer<'a>,
    /// With none, each prompt is text to continue, and stands alone.
    template: Option<ChatTemplate>,
    chat: Conversation,
    max_tokens: usize,
}

impl Args {
    pub fn run(&self) -> Result<()> {
        let (model, device) = (self.model.open()?, open_device(&self.device)?);
        let (vocabulary, files) = (model.vocabulary()?, model.text_files());
        let choice = self.chat_template.as_deref();
        let is_raw = self.raw || choice == Some(NO_TEMPLATE) && self.system.is_none();
        let wants_chat = self.system.is_some() || choice.is_some();
        let is_chat = !is_raw && (wants_chat || Sources::for_chats(files)?.is_some());
        if !is_chat && !is_raw && Sources::find(files)?.is_none() {
            note!("{} has no chat template, so it continues the text", files.name);
        }
        let open = || ChatTemplate::open(choice, &model, &vocabulary, Format::today());
        let template = is_chat.then(open).transpose()?;
        let mut rules = Rules::of(&model, &vocabulary, template.as_ref())?;
        rules.warn_of_what_is_not_followed();
        self.sampling.apply(&mut rules)?;
        rules.generation.validate(model.config.vocab_size())?;
        model.check_weights()?;

        let decoder = model.load(self.dtype.parse()?, &device)?;
        let of_model = rules.config["max_new_tokens"].as_u64().map(|count| count as usize);
        let messages = self.system.iter().map(|system| message("system", system)).collect();
        let mut session = Session {
            answerer: Answerer {
                decoder: &decoder,
                vocabulary: &vocabulary,
                rules: &rules,
                continues: !is_chat,
                cache: Cache::new(),
            },
            template,
            chat: Conversation { messages, ..Conversation::default() },
            max_tokens: self.max_tokens.or(of_model).unwrap_or(MAX_TOKENS),
        };
        match &self.prompt {
            Some(prompt) => session.answer(prompt).map(drop),
            None => session.converse(),
        }
    }
}

/// Gives `false` once nobody reads.
fn show(text: &str) -> bool {
    let mut out = stdout();
    out.write_all(printable(text).as_bytes()).and_then(|()| out.flush()).is_ok()
}

impl Session<'_> {
    fn converse(&mut self) -> Result<()> {
        let is_typed = stdin().is_terminal();
        if is_typed {
            note!("Type a message, and press Enter. Ctrl-D ends the chat.");
        }
        let mut lines = stdin().lines();
        while !is_typed || show("\n> ") {
            let Some(line) = lines.next().transpose().context("cannot read the input")? else {
                break;
            };
            if !line.trim().is_empty() && !self.answer(&line)? {
                break;
            }
        }
        Ok(())
    }

    fn prompt_for(&mut self, text: &str) -> Result<Vec<u32>> {
        let vocabulary = self.answerer.vocabulary;
        let Some(template) = &self.template else {
            let ids = vocabulary.encode(text)?.get_ids().to_vec();
            return Ok([vocabulary.opening_for(ids.iter().copied()), &ids].concat());
        };
        self.chat.messages.push(message("user", text));
        let chat = template.literal(&self.chat)?;
        let whole = template.render(&chat, &chat.messages, true)?;
        Ok(vocabulary.encode_broken(&whole.text, chat.breaker)?.get_ids().to_vec())
    }

    /// Prints the answer as it comes, and says whether anybody still reads.
    fn answer(&mut self, text: &str) -> Result<bool> {
        let prompt = self.prompt_for(text)?;
        let answer = self.answerer.answer(&prompt, self.max_tokens, show)?;
        let is_read = show("\n");
        if is_read && !answer.has_stopped {
            let limit = if answer.tokens == self.max_tokens {
                "--max-tokens"
            } else {
                "the model's context"
            };
            note!("(cut after {} tokens, by {limit})", answer.tokens);
        }
        self.chat.messages.push(message("assistant", &answer.text));
        Ok(is_read)
    }
}
