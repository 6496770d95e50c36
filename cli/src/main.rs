//! The `msamp` program. `docs/program.md` is the manual.

fn main() -> std::process::ExitCode {
    msamp_cli::main()
}
