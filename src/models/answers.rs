//! Generating tokens, for one prompt or for many at once.

use std::collections::VecDeque;

use candle_core::{DType, Tensor};

use super::cache::Sequence;
use super::tokens::in_vocabulary;
use super::{Cache, Decoder, Generation};
use crate::backend::HOST;
use crate::{Error, Result};

/// The prompts that [`Decoder::stream_batch`] works on at a time, unless it is told otherwise.
const USUAL_ROWS: usize = 16;

/// The most new tokens that a cache is given room for in advance. Few answers come near their limit.
const LONGEST_RESERVED: usize = 2048;

/// One prompt, and the tokens that have followed it.
struct Answer<'a> {
    generation: &'a Generation,
    tokens: Vec<u32>,
    prompt_length: usize,
    seed: u64,
    has_ended: bool,
}

impl<'a> Answer<'a> {
    fn new(model: &Decoder, prompt: &[u32], generation: &'a Generation) -> Result<Self> {
        if prompt.is_empty() {
            return Err(Error::invalid("the prompt's length", 0, "at least 1 token"));
        }
        for &token in prompt {
            in_vocabulary("a token id", token.into(), model.config().vocab_size())?;
        }
        generation.validate(model.config().vocab_size())?;
        Ok(Self {
            generation,
            tokens: prompt.to_vec(),
            prompt_length: prompt.len(),
            seed: generation.draw_seed(),
            has_ended: generation.most_tokens() == 0,
        })
    }

    /// What its cache should have room for.
    fn capacity(&self) -> usize {
        self.prompt_length + self.generation.most_tokens().min(LONGEST_RESERVED)
    }

    /// The next token, unless that stops it. `logits` are a vector.
    fn choose(&mut self, logits: &Tensor) -> Result<Option<u32>> {
        let logits = logits.to_vec1::<f32>()?.into_iter().map(f64::from).collect();
        let new = self.tokens.len() - self.prompt_length;
        let token = self.generation.choose(logits, &self.tokens, new, self.seed)?;
        let stops = self.generation.stops_at(token);
        self.has_ended = stops || new + 1 == self.generation.most_tokens();
        self.tokens.push(token);
        Ok((!stops).then_some(token))
    }
}

impl Decoder {
    /// The tokens that follow `prompt`, computed with a [`Cache`]. To choose the tokens yourself, call
    /// [`Self::next_logits`], which also says how precise they are.
    pub fn generate(&self, prompt: &[u32], generation: &Generation) -> Result<Vec<u32>> {
        self.stream(prompt, generation, &mut Cache::new())?.collect()
    }

    /// [`Self::generate`], a token at a time. It ends after an error.
    ///
    /// `prompt` is the whole sequence. What it shares with the start of `cache` is not computed
    /// again, so a chat can pass the same cache at every turn.
    pub fn stream<'a>(
        &'a self,
        prompt: &[u32],
        generation: &'a Generation,
        cache: &'a mut Cache,
    ) -> Result<impl Iterator<Item = Result<u32>> + use<'a>> {
        let (mut answer, sequence) =
            (Answer::new(self, prompt, generation)?, cache.only_row(self.id)?);
        sequence.keep_start_of(&prompt[..prompt.len() - 1]);
        sequence.capacity = sequence.capacity.max(answer.capacity());
        Ok(std::iter::from_fn(move || {
            if answer.has_ended {
                return None;
            }
            let token = self.step(vec![(&mut answer, &mut *sequence)]).map(|tokens| tokens[0]);
            answer.has_ended |= token.is_err();
            token.transpose()
        }))
    }

    /// [`Self::generate`] for each of `prompts`, which may differ in length and in their settings.
    ///
    /// It reads the weights once for a token of up to 16 prompts, so it is several times as fast as one prompt
    /// after another. Equal prompts that follow each other are read once. On the CPU, each answer is exactly that of its prompt alone.
    pub fn generate_batch<'a>(
        &'a self,
        prompts: impl IntoIterator<Item = (&'a [u32], &'a Generation)>,
    ) -> Result<Vec<Vec<u32>>> {
        let stream = self.stream_batch(prompts)?;
        let mut answers = vec![Vec::new(); stream.waiting.len()];
        for event in stream {
            let (index, token) = event?;
            answers[index].extend(token);
        }
        Ok(answers)
    }

    /// [`Self::generate_batch`], a token at a time. All the prompts are checked first.
    pub fn stream_batch<'a>(
        &'a self,
        prompts: impl IntoIterator<Item = (&'a [u32], &'a Generation)>,
    ) -> Result<BatchStream<'a>> {
        let answers = prompts.into_iter().enumerate();
        let waiting = answers
            .map(|(index, (prompt, generation))| {
                Ok((index, Answer::new(self, prompt, generation)?))
            })
            .collect::<Result<_>>()?;
        Ok(BatchStream {
            model: self,
            rows: USUAL_ROWS,
            waiting,
            running: Vec::new(),
            repeated: None,
            ready: VecDeque::new(),
        })
    }

    /// The next token of each answer, none of which has ended.
    fn step(&self, rows: Vec<(&mut Answer, &mut Sequence)>) -> Result<Vec<Option<u32>>> {
        let (answers, mut sequences): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
        let unseen =
            answers.iter().zip(&sequences).map(|(answer, seen)| &answer.tokens[seen.len()..]);
        let unseen: Vec<_> = unseen.collect();
        let logits = self.host_logits(&mut sequences, &unseen)?;
        let choose = |(row, answer): (usize, &mut Answer)| answer.choose(&logits.get(row)?);
        answers.into_iter().enumerate().map(choose).collect()
    }

    fn host_logits(&self, sequences: &mut [&mut Sequence], new: &[&[u32]]) -> Result<Tensor> {
        Ok(self.extend(sequences, new)?.to_device(&HOST)?.to_dtype(DType::F32)?)
    }
}

/// A prompt that has been read, for the next ones that equal it.
struct Repeated {
    prompt: Vec<u32>,
    sequence: Sequence,
    logits: Tensor,
}

/// The tokens of several answers as they come, from [`Decoder::stream_batch`].
///
/// An item is the index of a prompt with its next token, or with `None` once its answer has ended. The next
/// prompt then takes that row. The stream ends after an error.
pub struct BatchStream<'a> {
    model: &'a Decoder,
    rows: usize,
    waiting: VecDeque<(usize, Answer<'a>)>,
    running: Vec<(usize, Answer<'a>, Sequence)>,
    repeated: Option<Repeated>,
    ready: VecDeque<(usize, Option<u32>)>,
}

impl<'a> BatchStream<'a> {
    /// Works on `rows` prompts at a time, in place of 16. Each has a cache. It changes only the speed and the memory.
    pub fn with_rows(self, rows: usize) -> Result<Self> {
        if rows == 0 {
            return Err(Error::invalid("the number of rows", 0, "at least 1"));
        }
        Ok(Self { rows, ..self })
    }

    /// Gives up the prompt of `index`, for a reason of your own. The stream has no more items for it.
    pub fn cancel(&mut self, index: usize) {
        self.waiting.retain(|(known, _)| *known != index);
        self.running.retain(|(known, ..)| *known != index);
        self.ready.retain(|(known, _)| *known != index);
    }

    /// Gives `answer` a row. If its prompt is repeated, it gets its first token at once.
    fn admit(&mut self, index: usize, mut answer: Answer<'a>) -> Result<()> {
        let mut sequence = Sequence::with_capacity(answer.capacity());
        let comes_again =
            self.waiting.front().is_some_and(|(_, next)| next.tokens == answer.tokens);
        let mut read = self.repeated.take().filter(|read| read.prompt == answer.tokens);
        if read.is_none() && comes_again {
            let (prompt, mut sequence) = (answer.tokens.clone(), Sequence::with_capacity(0));
            let logits = self.model.host_logits(&mut [&mut sequence], &[&prompt])?.get(0)?;
            read = Some(Repeated { prompt, sequence, logits });
        }
        if let Some(read) = &read {
            sequence = read.sequence.clone();
            sequence.capacity = answer.capacity();
            let token = answer.choose(&read.logits)?;
            self.ready.extend(events(index, token, &answer));
        }
        self.repeated = read.filter(|_| comes_again);
        if !answer.has_ended {
            self.running.push((index, answer, sequence));
        }
        Ok(())
    }

    fn advance(&mut self) -> Result<()> {
        while self.running.len() < self.rows
            && let Some((index, answer)) = self.waiting.pop_front()
        {
            if answer.has_ended {
                self.ready.push_back((index, None));
            } else {
                self.admit(index, answer)?;
            }
        }
        if self.running.is_empty() {
            return Ok(());
        }
        let rows = self.running.iter_mut().map(|(_, answer, sequence)| (answer, sequence));
        for (token, (index, answer, _)) in
            self.model.step(rows.collect())?.into_iter().zip(&self.running)
        {
            self.ready.extend(events(*index, token, answer));
        }
        self.running.retain(|(_, answer, _)| !answer.has_ended);
        Ok(())
    }
}

/// What a stream says of an answer that has just chosen `token`.
fn events(
    index: usize,
    token: Option<u32>,
    answer: &Answer,
) -> impl Iterator<Item = (usize, Option<u32>)> {
    token
        .map(|token| (index, Some(token)))
        .into_iter()
        .chain(answer.has_ended.then_some((index, None)))
}

impl Iterator for BatchStream<'_> {
    type Item = Result<(usize, Option<u32>)>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.ready.is_empty()
            && let Err(error) = self.advance()
        {
            (self.waiting, self.running, self.ready) = Default::default();
            return Some(Err(error));
        }
        self.ready.pop_front().map(Ok)
    }
}

impl std::fmt::Debug for BatchStream<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("BatchStream");
        fields.field("waiting", &self.waiting.len()).field("running", &self.running.len());
        fields.finish_non_exhaustive()
    }
}
