//! The `msamp` program. What is public here serves the examples and benchmarks, and is no API.

#![allow(missing_docs)]

mod adapter;
mod chat;
mod console;
mod data;
mod device;
mod eval;
mod export;
mod finetune;
mod flags;
mod folder;
mod generate;
pub mod hub;
pub mod input;
mod model;
pub mod plot;
mod score;
mod vocabulary;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::{CommandFactory, Parser};
pub use input::text;

/// Fine-tunes language models in FP8, tries them, and exports them.
#[derive(Parser)]
#[command(name = "msamp", version, propagate_version = true)]
enum Command {
    Finetune(Box<finetune::Args>),
    Generate(generate::Args),
    Eval(eval::Args),
    Export(export::Args),
    /// Copies candle-transformers into this Cargo package, rewritten to train with msamp
    Vendor {
        /// Where the copy goes
        #[arg(value_name = "DIR", default_value = crate::vendor::FOLDER)]
        folder: PathBuf,
    },
}

pub fn main() -> ExitCode {
    exit_code(match Command::parse() {
        // It reads its words again, over those of a config file.
        Command::Finetune(_) => {
            let command = finetune::Args::command().bin_name("msamp finetune");
            return finetune::main(command, std::env::args_os().skip(2).collect());
        }
        Command::Generate(args) => args.run(),
        Command::Eval(args) => args.run(),
        Command::Export(args) => args.run(),
        Command::Vendor { folder } => {
            crate::vendor::vendor(&folder).map_err(|error| anyhow!("{error}"))
        }
    })
}

/// `msamp finetune`, as a program of its own.
pub fn finetune_main() -> ExitCode {
    finetune::main(finetune::Args::command(), std::env::args_os().skip(1).collect())
}

fn exit_code(outcome: Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    console::error(format_args!("error: {error:#}"));
    ExitCode::FAILURE
}

fn today() -> chrono::NaiveDate {
    chrono::Local::now().date_naive()
}
