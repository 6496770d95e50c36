//! What the program prints. A closed pipe loses the text, and never the run.

use std::fmt::Arguments;
use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

static IS_SILENT: AtomicBool = AtomicBool::new(false);

/// A line of the result, on standard output.
macro_rules! say {
    ($($text:tt)+) => { $crate::console::line(std::io::stdout(), format_args!($($text)+)) };
}
/// A line of progress or a warning, on standard error.
macro_rules! note {
    ($($text:tt)+) => { $crate::console::line(std::io::stderr(), format_args!($($text)+)) };
}
pub(crate) use {note, say};

/// Ends all but errors, as on the ranks that do not lead.
pub fn silence() {
    IS_SILENT.store(true, Ordering::Relaxed);
}

pub fn line(mut out: impl Write, text: Arguments) {
    if cfg!(test) {
        // Only this macro's output is captured.
        println!("{text}");
    } else if !IS_SILENT.load(Ordering::Relaxed) {
        let _ = writeln!(out, "{}", printable(&text.to_string()));
    }
}

pub fn error(text: Arguments) {
    let _ = writeln!(std::io::stderr(), "{}", printable(&text.to_string()));
}

/// `text`, with the characters that would command a terminal spelt out.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// `text` from a user's file, with what would start another line spelt out.
pub fn one_line(text: &str) -> String {
    let breaks = ['\n', '\u{2028}', '\u{2029}'];
    breaks.iter().fold(text.to_owned(), |text, c| text.replace(*c, &c.escape_default().to_string()))
}

/// `path` as one word of a shell command, and never as a flag.
pub fn quoted(path: &Path) -> String {
    let text = path.to_string_lossy();
    let text = if text.starts_with('-') { format!("./{text}").into() } else { text };
    shlex::try_quote(&text).unwrap_or_default().into_owned()
}

/// `1 record`, or `2 records`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A share that is neither none nor all never reads as 0% or 100%.
pub fn percent(part: usize, whole: usize) -> String {
    match 100.0 * part as f64 / whole.max(1) as f64 {
        share if part > 0 && share < 1.0 => "under 1%".to_owned(),
        share if part < whole => format!("{:.0}%", share.min(99.0)),
        share => format!("{share:.0}%"),
    }
}
