//! A text file, a part at a time, the same however it was saved.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::MAX_RECORD_BYTES;

const CHUNK: usize = 64 << 10;

/// The text of a file in UTF-8, or in UTF-16 with a byte-order mark, with `\n` line ends.
pub fn read(path: &Path) -> Result<String> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut text = Text::new(file);
    while text.grow().map_err(|error| anyhow!("{}:{error}", path.display()))? {}
    Ok(text.held)
}

fn line_ends(text: &[u8]) -> usize {
    text.iter().filter(|&&byte| byte == b'\n').count()
}

/// The part of a file that has been read and not yet passed. An error starts with its line number.
pub struct Text {
    source: Box<dyn Read>,
    /// A character or a line end that the next bytes may complete.
    pending: Vec<u8>,
    held: String,
    start: usize,
    /// How much of the rest a parser has read.
    lent: usize,
    line: usize,
}

impl Text {
    pub fn new(bytes: impl Read + 'static) -> Self {
        let source =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        Self {
            source: Box::new(source),
            pending: Vec::new(),
            held: String::new(),
            start: 0,
            lent: 0,
            line: 1,
        }
    }

    pub fn rest(&self) -> &str {
        &self.held[self.start..]
    }

    /// The line, counted from 1, on which [`Self::rest`] starts.
    pub fn line(&self) -> usize {
        self.line
    }

    pub fn pass(&mut self, bytes: usize) {
        self.line += line_ends(&self.rest().as_bytes()[..bytes]);
        self.start += bytes;
        self.lent = self.lent.saturating_sub(bytes);
    }

    /// Has [`Read`] begin at the rest again. It returns how far that had come.
    pub fn rewind(&mut self) -> usize {
        std::mem::take(&mut self.lent)
    }

    /// Passes white space, and gives the character after it.
    pub fn next_visible(&mut self) -> Result<Option<char>> {
        loop {
            self.pass(self.rest().len() - self.rest().trim_start().len());
            if !self.rest().is_empty() || !self.grow()? {
                return Ok(self.rest().chars().next());
            }
        }
    }

    /// Reads as much again as it holds, or gives `false` at the end of the file.
    pub fn grow(&mut self) -> Result<bool> {
        self.held.drain(..std::mem::take(&mut self.start));
        let (mut bytes, wanted) = (std::mem::take(&mut self.pending), CHUNK.max(self.held.len()));
        let outcome = self.source.by_ref().take(wanted as u64).read_to_end(&mut bytes);
        let line = |offset: usize| {
            self.line + line_ends(self.held.as_bytes()) + line_ends(&bytes[..offset])
        };
        let read =
            outcome.map_err(|error| anyhow!("{}: cannot read on: {error}", line(bytes.len())))?;
        let goes_on = read == wanted;
        let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let is_broken = bytes.len() - valid.len() > if goes_on { 3 } else { 0 };
        if let Some(offset) = valid.find('\0') {
            bail!("{}: this is not UTF-8 text, or it has a NUL character", line(offset));
        }
        if is_broken {
            bail!("{}: this is not UTF-8 text: save the file as UTF-8", line(valid.len()));
        }
        let whole = valid.strip_suffix('\r').filter(|_| goes_on).unwrap_or(valid);
        self.held.push_str(&whole.replace("\r\n", "\n").replace('\r', "\n"));
        self.pending = bytes[whole.len()..].to_vec();
        Ok(!bytes.is_empty())
    }
}

/// For a parser. What it has read stays in the rest until it is passed, and may be no more than one record's limit.
impl Read for Text {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.lent > MAX_RECORD_BYTES + CHUNK {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        while self.lent == self.rest().len() && self.grow().map_err(io::Error::other)? {}
        let count = (&self.rest().as_bytes()[self.lent..]).read(out)?;
        self.lent += count;
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(bytes: Vec<u8>) -> Result<String> {
        let mut text = Text::new(std::io::Cursor::new(bytes));
        while text.grow()? {}
        Ok(text.held)
    }

    #[test]
    fn every_saved_form_reads_as_the_clean_text_wherever_a_chunk_ends() {
        for before in CHUNK - 16..CHUNK {
            let clean = "a".repeat(before) + "naïve 🦀\nline two\n";
            let marked = format!("\u{FEFF}{}", clean.replace('\n', "\r\n"));
            let forms = [
                marked.clone().into_bytes(),
                clean.replace('\n', "\r").into_bytes(),
                marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            ];
            assert!(forms.into_iter().all(|bytes| decode(bytes).unwrap() == clean));
        }
    }

    #[test]
    fn another_encoding_is_refused_with_its_line() {
        for bytes in [&b"one\ncaf\xE9\n"[..], b"one\n\xC3", b"one\nt\0w\0o\0"] {
            let error = decode(bytes.to_vec()).unwrap_err().to_string();
            assert!(error.starts_with("2: this is not UTF-8"), "{error}");
        }
    }
}
