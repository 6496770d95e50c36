//! `msamp finetune`, with nothing to install. `docs/finetune.md` is the manual.

fn main() -> std::process::ExitCode {
    msamp::cli::finetune_main()
}
