//! A few held-out prompts, with the expected answers and the model's.

use anyhow::Result;
use msamp::models::Decoder;

use super::inputs::Inputs;
use crate::answering::{Answerer, Request, Rules};
use crate::console::say;
use crate::data::{Kind, Question};

const COUNT: usize = 2;
/// Of a text, which has no prompt: the tokens that are given, and those that follow.
const TEXT_TOKENS: [usize; 2] = [16, 24];
/// An answer may be this much longer than the expected one, up to a limit.
const SLACK: usize = 16;
const LONGEST_ANSWER: usize = 128;
const PROMPT_CHARACTERS: usize = 200;

pub struct Samples {
    rules: Rules,
    /// Each with the most tokens of its answer.
    questions: Vec<(Question, usize)>,
    before: Vec<String>,
}

impl Samples {
    /// With the answers of the model before training.
    pub fn new(inputs: &Inputs, model: &Decoder) -> Result<Self> {
        let (data, vocabulary) = (&inputs.data.held_out, &inputs.encoder.vocabulary);
        let mut questions = Vec::new();
        for index in (0..data.len())
            .filter(|&index| !data.has(index, Kind::Bad) || data.has(index, Kind::Good))
            .take(COUNT)
        {
            if data.has(index, Kind::Prompt) {
                let expected =
                    vocabulary.encode(&data.details(index)?.expected.unwrap_or_default())?;
                let most = inputs
                    .run
                    .settings
                    .objective
                    .max_tokens
                    .unwrap_or_default()
                    .min(LONGEST_ANSWER);
                questions.push((
                    Question { prompt: data.prompt(index)?, expected: expected.get_ids().to_vec() },
                    most,
                ));
                continue;
            }
            let Some(question) =
                data.questions(index, vocabulary.opening.len())?.into_iter().next()
            else {
                questions.push((data.continuation(index, TEXT_TOKENS[0])?, TEXT_TOKENS[1]));
                continue;
            };
            let most = LONGEST_ANSWER.min(question.expected.len() + SLACK);
            questions.push((question, most));
        }
        if let Some(given) = inputs.run.settings.sample_tokens {
            questions.iter_mut().for_each(|(_, most)| *most = given);
        }
        questions.retain(|(question, most)| {
            *most > 0 && question.prompt.len() <= model.config().max_position_embeddings()
        });
        let rules = Rules::of(&inputs.source, vocabulary, inputs.template())?;
        let samples = Self { rules, questions, before: Vec::new() };
        Ok(Self { before: samples.answers(inputs, model)?, ..samples })
    }

    fn answers(&self, inputs: &Inputs, decoder: &Decoder) -> Result<Vec<String>> {
        let (vocabulary, continues) = (&inputs.encoder.vocabulary, !inputs.data.has_chats);
        let request = |(question, most): &(Question, usize)| {
            Request::new(&self.rules, decoder.config(), question.prompt.clone(), *most)
        };
        let (requests, mut answers) =
            (self.questions.iter().map(request).collect::<Result<Vec<_>>>()?, Vec::new());
        Answerer { decoder, vocabulary, rules: &self.rules, continues }.answer_all(
            &requests,
            COUNT,
            |_, answer| {
                answers.push(shown(&answer.text, !answer.has_stopped));
                Ok(true)
            },
        )?;
        Ok(answers)
    }

    pub fn show(&self, inputs: &Inputs, model: &Decoder) -> Result<()> {
        let (vocabulary, after) = (&inputs.encoder.vocabulary, self.answers(inputs, model)?);
        for (index, (Question { prompt, expected }, most)) in self.questions.iter().enumerate() {
            let prompt = vocabulary.decode(prompt)?;
            let start = prompt.char_indices().rev().nth(PROMPT_CHARACTERS).map_or(0, |(at, _)| at);
            say!(
                "held-out sample {}: {}{:?}",
                index + 1,
                if start > 0 { "..." } else { "" },
                &prompt[start..]
            );
            let text =
                self.rules.expected_text(&expected[..expected.len().min(*most)], vocabulary)?;
            if !expected.is_empty() {
                say!("  expected: {}", shown(&text, expected.len() > *most));
            }
            say!("  before:   {}\n  after:    {}", self.before[index], after[index]);
        }
        Ok(())
    }
}

fn shown(text: &str, is_cut: bool) -> String {
    format!("{}{}", crate::console::one_line(text), if is_cut { "..." } else { "" })
}
