//! The flags that choose an objective, and those of each.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::console::note;
use crate::data::{Dataset, Kind, Purpose};
use crate::finetune::defaults::announce;
use crate::flags::{count, non_negative, positive};
use crate::hub::ModelFiles;

/// The reward that needs no program.
const EXACT_MATCH: &str = "exact-match";

/// From this ratio of the labels on, KTO weights them by itself.
const IMBALANCE: usize = 4;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    #[default]
    Supervised,
    Dpo,
    Kto,
    Distillation,
    Grpo,
}

impl Method {
    pub fn name(self) -> &'static str {
        match self {
            Self::Supervised => "supervised tuning",
            Self::Dpo => "DPO",
            Self::Kto => "KTO",
            Self::Distillation => "distillation",
            Self::Grpo => "GRPO",
        }
    }

    /// Whether its loss is made of log-probabilities, which need a precise forward.
    pub fn is_precise(self) -> bool {
        matches!(self, Self::Dpo | Self::Kto | Self::Grpo)
    }
}

/// The numbers that a run's objective reads are `None` only until [`Self::complete`] has chosen them.
#[derive(clap::Args, Clone, Default, Serialize, Deserialize)]
#[command(
    next_help_heading = "Preferences, a teacher or a reward (pairs of `chosen` and `rejected` choose DPO)"
)]
#[serde(default)]
pub struct ObjectiveFlags {
    /// DPO and KTO: a larger value keeps the model nearer to the one that it began as [default: 0.1]
    #[arg(long, value_parser = positive)]
    pub beta: Option<f64>,
    /// Train with KTO, on answers whose `label` says whether they are good
    #[arg(long, conflicts_with_all = ["teacher", "reward"])]
    pub kto: bool,
    /// KTO: the factor on the loss of a good answer [default: 1, unless one label is rare]
    #[arg(long, value_name = "WEIGHT", value_parser = positive)]
    pub good_weight: Option<f64>,
    /// KTO: the factor on the loss of a bad answer [default: 1, unless one label is rare]
    #[arg(long, value_name = "WEIGHT", value_parser = positive)]
    pub bad_weight: Option<f64>,

    /// Distil this model, which has the same vocabulary: a Hub id, a folder, or a GGUF file
    #[arg(long, value_name = "MODEL", conflicts_with = "reward")]
    pub teacher: Option<String>,
    /// Distillation: learn on the student's own samples for the data's prompts, and not on the data's answers
    #[arg(long)]
    pub on_policy: bool,
    /// Distillation: lower KL(student || teacher), in place of KL(teacher || student)
    #[arg(long)]
    pub reverse_kl: bool,
    /// Distillation: add the cross-entropy of the data's answers, times this [default: 0]
    #[arg(long, value_name = "WEIGHT", value_parser = non_negative, conflicts_with = "on_policy")]
    pub label_weight: Option<f64>,

    /// Train with GRPO. The program reads a line of JSON for each sample, and writes a number. Or `exact-match`, which compares with the record's `answer`
    #[arg(long, value_name = "PROGRAM", value_parser = command)]
    pub reward: Option<String>,
    /// GRPO: the seconds that the program may take for one sample [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = positive)]
    pub reward_timeout: Option<f64>,
    /// GRPO: the samples of each prompt [default: 8]
    #[arg(long, value_name = "N", value_parser = group_size)]
    pub group_size: Option<usize>,
    /// GRPO: add the KL divergence from the model that the run began with, times this [default: 0]
    #[arg(long, value_name = "WEIGHT", value_parser = non_negative)]
    pub kl_penalty: Option<f64>,
    /// GRPO and --on-policy: the most tokens in a sample [default: 256]
    #[arg(long, value_name = "N", value_parser = count)]
    pub max_tokens: Option<usize>,
    /// GRPO and distillation: what the logits are divided by, in the samples and in the loss [default: 1]
    #[arg(long, value_name = "T", value_parser = temperature)]
    pub temperature: Option<f64>,
}

fn group_size(text: &str) -> Result<usize> {
    match text.parse()? {
        size @ 2..=1024 => Ok(size),
        _ => bail!(
            "it must be from 2 to 1024, since a sample is compared with the others of its prompt"
        ),
    }
}

fn temperature(text: &str) -> Result<f64> {
    let value = text.parse()?;
    ensure!((0.01..=100.0).contains(&value), "it must be from 0.01 to 100");
    Ok(value)
}

fn command(text: &str) -> Result<String> {
    words(text).map(|_| text.to_owned())
}

/// A program and its arguments. Quotes group words, and nothing is expanded.
pub(super) fn words(command: &str) -> Result<Vec<String>> {
    if Path::new(command).is_file() {
        return Ok(vec![command.to_owned()]);
    }
    let words = shlex::split(command).filter(|words| !words.is_empty());
    words.context("it must be a program, with any arguments after it, and all its quotes closed")
}

impl ObjectiveFlags {
    /// Makes the paths independent of the current folder.
    pub fn settle(&mut self) -> Result<()> {
        self.teacher.iter_mut().try_for_each(ModelFiles::settle)?;
        let Some(command) = self.program() else { return Ok(()) };
        let mut words = words(command)?;
        // An argument that is a plain word may only happen to be a file's name.
        let is_path = |(at, word): &(usize, &mut String)| {
            (*at == 0 || word.contains(['.', '/'])) && Path::new(word).is_file()
        };
        for (_, word) in words.iter_mut().enumerate().filter(is_path) {
            *word = std::path::absolute(&word)?.to_string_lossy().into_owned();
        }
        self.reward = Some(shlex::try_join(words.iter().map(String::as_str))?);
        Ok(())
    }

    /// The command of `--reward`, unless that is built in.
    pub fn program(&self) -> Option<&str> {
        self.reward.as_deref().filter(|&reward| reward != EXACT_MATCH)
    }

    pub fn purpose(&self) -> Purpose {
        match self {
            Self { kto: true, .. } => Purpose::Labels,
            Self { teacher: Some(_), on_policy: true, .. } => Purpose::Prompts,
            Self { teacher: Some(_), .. } => Purpose::Teaching,
            _ if self.program().is_some() => Purpose::Records,
            Self { reward: Some(_), .. } => Purpose::Questions,
            _ => Purpose::Answers,
        }
    }

    /// What they choose, for data that are pairs or not.
    pub fn method(&self, has_pairs: bool) -> Method {
        match self.purpose() {
            Purpose::Answers if has_pairs => Method::Dpo,
            Purpose::Answers => Method::Supervised,
            Purpose::Labels => Method::Kto,
            Purpose::Teaching | Purpose::Prompts => Method::Distillation,
            Purpose::Questions | Purpose::Records => Method::Grpo,
        }
    }

    /// How many samples the model draws for each record, if it does.
    pub fn samples(&self) -> Option<usize> {
        self.purpose().wants_prompts().then(|| self.group_size.unwrap_or(1))
    }

    /// Fails if a flag belongs to another objective than `method`.
    pub fn require_all_used(&self, method: Method) -> Result<()> {
        use Method::{Distillation, Dpo, Grpo, Kto};
        let kto = ("KTO, which --kto chooses", method == Kto);
        let taught = ("distillation, which --teacher chooses", method == Distillation);
        let grpo = ("GRPO, which --reward chooses", method == Grpo);
        let flags = [
            ("beta", self.beta.is_some(), ("DPO and KTO", matches!(method, Dpo | Kto))),
            ("good-weight", self.good_weight.is_some(), kto),
            ("bad-weight", self.bad_weight.is_some(), kto),
            ("on-policy", self.on_policy, taught),
            ("reverse-kl", self.reverse_kl, taught),
            ("label-weight", self.label_weight.is_some(), taught),
            (
                "reward-timeout",
                self.reward_timeout.is_some(),
                ("a program of --reward", self.program().is_some()),
            ),
            ("group-size", self.group_size.is_some(), grpo),
            ("kl-penalty", self.kl_penalty.is_some(), grpo),
            (
                "max-tokens",
                self.max_tokens.is_some(),
                ("GRPO and --on-policy", self.samples().is_some()),
            ),
            (
                "temperature",
                self.temperature.is_some(),
                ("GRPO and distillation", grpo.1 || taught.1),
            ),
        ];
        let unused = flags.into_iter().find(|&(_, is_given, (_, applies))| is_given && !applies);
        let Some((flag, _, (owner, _))) = unused else { return Ok(()) };
        let hint = match (flag, method) {
            ("beta", Grpo) => ". GRPO's weight on the KL divergence is --kl-penalty",
            ("beta", Method::Supervised) => ". DPO needs records with `chosen` and `rejected`",
            _ => "",
        };
        bail!("--{flag} is for {owner}, and this run is {}{hint}", method.name())
    }

    /// Gives `method` the defaults that no flag has set.
    pub fn complete(&mut self, method: Method, data: &Dataset) {
        let default = |flag: &mut Option<f64>, applies: bool, value| {
            *flag = flag.or(applies.then_some(value))
        };
        let is_sampled = self.purpose().wants_prompts();
        if method == Method::Kto && self.good_weight.or(self.bad_weight).is_none() {
            self.balance_labels(data);
        }
        default(&mut self.beta, matches!(method, Method::Dpo | Method::Kto), 0.1);
        default(&mut self.good_weight, method == Method::Kto, 1.0);
        default(&mut self.bad_weight, method == Method::Kto, 1.0);
        default(&mut self.label_weight, method == Method::Distillation && !is_sampled, 0.0);
        default(&mut self.kl_penalty, method == Method::Grpo, 0.0);
        default(&mut self.temperature, matches!(method, Method::Distillation | Method::Grpo), 1.0);
        self.group_size = self.group_size.or((method == Method::Grpo).then_some(8));
        self.max_tokens = self.max_tokens.or(is_sampled.then_some(256));
    }

    /// Where one label is rare, the other would only push all answers up, or all down.
    fn balance_labels(&mut self, data: &Dataset) {
        let [good, bad] = [Kind::Good, Kind::Bad]
            .map(|kind| (0..data.len()).filter(|&item| data.has(item, kind)).count());
        if good.min(bad) == 0 {
            note!(
                "warning: all the answers are {}, and KTO learns best from both kinds",
                if bad == 0 { "good" } else { "bad" }
            );
            return;
        }
        if good.max(bad) < IMBALANCE * good.min(bad) {
            return;
        }
        let [of_good, of_bad] =
            [good, bad].map(|count| (50.0 * (good + bad) as f64 / count as f64).round() / 100.0);
        (self.good_weight, self.bad_weight) = (Some(of_good), Some(of_bad));
        announce(
            format!("--good-weight {of_good} --bad-weight {of_bad}"),
            format!(
                "{good} answers are good and {bad} are bad, and both kinds should count equally"
            ),
        );
    }
}
