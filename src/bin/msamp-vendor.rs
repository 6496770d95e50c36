//! `msamp vendor`, for those who have not installed the whole program.

fn main() -> std::process::ExitCode {
    msamp::vendor::main()
}
