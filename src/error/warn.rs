use std::fmt::Display;

/// Goes to `log` if a logger would show it, and to stderr if not. `MSAMP_WARNINGS=off` drops it.
pub(crate) fn warn(message: impl Display) {
    if std::env::var_os("MSAMP_WARNINGS").is_some_and(|value| value == "off") {
        return;
    }
    if log::log_enabled!(target: "msamp", log::Level::Warn) {
        log::warn!(target: "msamp", "{message}");
    } else {
        use std::io::Write;
        // A closed stderr must not stop training.
        let _ = writeln!(std::io::stderr(), "msamp: warning: {message}");
    }
}
