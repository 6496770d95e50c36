//! The reward of a sample: an exact match, or the number that the user's program answers with.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use minijinja::Value;

use super::flags::{ObjectiveFlags, words};
use crate::console::say;
use crate::data::Details;
use crate::finetune::ranks::Ranks;
use crate::input::{entries, parse_json};

const USUAL_TIMEOUT: f64 = 60.0;
/// No number needs more bytes.
const LONGEST_LINE: u64 = 1024;
/// How long a program has to end by itself.
const GRACE: Duration = Duration::from_secs(1);
/// How long a line too many is waited for, after a batch.
const ECHO: Duration = Duration::from_millis(10);

/// A failure of the program, of which every rank has heard. The weights are still sound.
#[derive(Debug, thiserror::Error)]
#[error("the reward program {0}")]
pub struct RewardFailure(String);

pub enum Reward {
    ExactMatch,
    /// Only rank 0 has it.
    Program(Option<Program>),
}

impl Reward {
    pub fn start(flags: &ObjectiveFlags, ranks: &Ranks) -> Result<Self> {
        let Some(command) = flags.program() else { return Ok(Self::ExactMatch) };
        let start = || Program::start(command, flags.reward_timeout.unwrap_or(USUAL_TIMEOUT));
        ranks.leads().then(start).transpose().map(Self::Program)
    }

    /// For each of this rank's completions. Every rank calls it.
    pub fn of(&mut self, completions: Vec<(Details, String)>, ranks: &Ranks) -> Result<Vec<f64>> {
        let Self::Program(program) = self else {
            let matches = |(details, text): (Details, String)| {
                details.expected.is_some_and(|own| own.trim() == text.trim())
            };
            return Ok(completions.into_iter().map(matches).map(f64::from).collect());
        };
        let lines = completions.into_iter().map(|(details, text)| line(&details, &text));
        let all = ranks.gather_all(&lines.collect::<Result<Vec<_>>>()?)?;
        let score = |program: &mut Program| {
            let rewards =
                all.iter().map(|lines| program.rewards(lines)).collect::<Result<Vec<_>>>();
            rewards.map_err(|error| format!("{error:#}"))
        };
        let of_leader =
            ranks.gather_all(&program.as_mut().map_or(Ok(Vec::new()), score))?.swap_remove(0);
        Ok(of_leader.map_err(RewardFailure)?.swap_remove(ranks.rank()))
    }
}

/// The record with `completion`. One that it has itself stays under another key.
fn line(details: &Details, completion: &str) -> Result<String> {
    let record = parse_json(details.record.as_deref().unwrap_or("{}"))?;
    let renamed = |(key, value): (String, Value)| match key.as_str() {
        "completion" => ("record_completion".to_owned(), value),
        _ => (key, value),
    };
    let fields: Value = entries(&record)
        .map(renamed)
        .chain([("completion".to_owned(), completion.into())])
        .collect();
    Ok(serde_json::to_string(&fields)? + "\n")
}

pub struct Program {
    child: Child,
    /// Threads work the pipes, so that a program that is stuck cannot block the run.
    requests: Option<Sender<String>>,
    answers: Receiver<String>,
    timeout: Duration,
}

impl Program {
    fn start(shown: &str, timeout: f64) -> Result<Self> {
        let words = words(shown)?;
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).stdin(Stdio::piped()).stdout(Stdio::piped());
        // Python would keep its answers in a buffer.
        command.env("PYTHONUNBUFFERED", "1");
        // In a group of its own, Ctrl-C leaves it to finish the step.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let mut child = command.spawn().with_context(|| {
            format!(
                "cannot start the reward program {shown}. A script needs to be executable, or to follow its \
                 interpreter, as in --reward 'python3 reward.py'"
            )
        })?;
        say!("reward: started {shown}");
        let (mut input, output) =
            child.stdin.take().zip(child.stdout.take()).context("it has no pipes")?;
        let ((requests, to_write), (read, answers)) =
            (mpsc::channel::<String>(), mpsc::sync_channel(1));
        thread::spawn(move || {
            to_write.iter().try_for_each(|line| input.write_all(line.as_bytes()))
        });
        thread::spawn(move || {
            let mut output = BufReader::new(output);
            loop {
                let mut line = Vec::new();
                let length = output.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line);
                if length.unwrap_or(0) == 0
                    || read.send(String::from_utf8_lossy(&line).into_owned()).is_err()
                {
                    return;
                }
            }
        });
        let timeout = Duration::try_from_secs_f64(timeout).unwrap_or(Duration::MAX);
        Ok(Self { child, requests: Some(requests), answers, timeout })
    }

    fn rewards(&mut self, lines: &[String]) -> Result<Vec<f64>> {
        let rewards = lines.iter().map(|line| self.reward(line)).collect::<Result<_>>()?;
        self.require_silence(ECHO).map(|()| rewards)
    }

    /// A line too many would give each later sample the reward of another.
    fn require_silence(&self, wait: Duration) -> Result<()> {
        match self.answers.recv_timeout(wait) {
            Ok(line) => bail!(
                "wrote {:?}, which no sample asked for: it must write one line for each, and anything else to stderr",
                line.trim_end()
            ),
            Err(_) => Ok(()),
        }
    }

    fn reward(&mut self, line: &str) -> Result<f64> {
        self.require_silence(Duration::ZERO)?;
        // If it has closed its input, its output tells.
        self.requests.iter().for_each(|requests| drop(requests.send(line.to_owned())));
        match self.answers.recv_timeout(self.timeout) {
            Ok(answer) => (answer.trim().parse().ok().filter(|reward: &f64| reward.is_finite()))
                .ok_or_else(|| {
                    anyhow!("answered {:?}, which is not a finite number", answer.trim_end())
                }),
            Err(RecvTimeoutError::Timeout) => bail!(
                "gave no answer in {} s: it must flush each line that it writes. If it is only slow, raise --reward-timeout",
                self.timeout.as_secs_f64()
            ),
            Err(RecvTimeoutError::Disconnected) => match self.ending() {
                Some(status) => {
                    bail!("ended ({status}), and must go on answering until its input ends")
                }
                None => bail!("closed its output, and must go on answering until its input ends"),
            },
        }
    }

    /// How it has ended, if it does so soon.
    fn ending(&mut self) -> Option<std::process::ExitStatus> {
        let started = Instant::now();
        loop {
            match self.child.try_wait() {
                Ok(None) if started.elapsed() < GRACE => thread::sleep(Duration::from_millis(5)),
                status => return status.ok().flatten(),
            }
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.requests = None;
        if self.ending().is_some() {
            return;
        }
        #[cfg(unix)]
        {
            use rustix::process::{Pid, Signal, kill_process_group};
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        }
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
