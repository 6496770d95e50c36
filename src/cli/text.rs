//! Reading a text file the same way however it was saved.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};

/// The text of a UTF-8 or UTF-16 file, without a byte-order mark and with `\n` line ends.
pub fn read(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    decode(bytes).map_err(|error| anyhow!("{}:{error}", path.display()))
}

/// The line, counted from 1, on which what follows `before` starts.
pub fn line_after(before: &str) -> usize {
    1 + before.bytes().filter(|&byte| byte == b'\n').count()
}

fn decode(bytes: Vec<u8>) -> Result<String> {
    let mut text = match bytes[..] {
        [0xFF, 0xFE, ..] | [1..=0x7F, 0, ..] => utf16(&bytes, u16::from_le_bytes)?,
        [0xFE, 0xFF, ..] | [0, 1..=0x7F, ..] => utf16(&bytes, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let valid =
                String::from_utf8_lossy(&error.as_bytes()[..error.utf8_error().valid_up_to()]);
            anyhow!(
                "{}: this is not UTF-8 or UTF-16 text; save the file as UTF-8",
                line_after(&valid)
            )
        })?,
    };
    if let Some(position) = text.find('\0') {
        bail!(
            "{}: this is not UTF-8 or UTF-16 text, as it holds a zero byte",
            line_after(&text[..position])
        );
    }
    if text.starts_with('\u{FEFF}') {
        text.remove(0);
    }
    if text.contains('\r') {
        text = text.replace("\r\n", "\n");
        text = text.replace('\r', "\n");
    }
    Ok(text)
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String> {
    let (pairs, odd) = bytes.as_chunks();
    let mut text = String::with_capacity(pairs.len());
    for decoded in char::decode_utf16(pairs.iter().copied().map(unit)) {
        text.push(
            decoded.map_err(|_| anyhow!("{}: the UTF-16 text is damaged", line_after(&text)))?,
        );
    }
    if !odd.is_empty() {
        bail!("{}: the UTF-16 text is cut short", line_after(&text));
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::decode;

    #[test]
    fn every_saved_form_reads_as_the_clean_text() {
        let clean = "naïve 🦀\nline two\n";
        let marked = format!("\u{FEFF}{}", clean.replace('\n', "\r\n"));
        let forms = [
            marked.clone().into_bytes(),
            clean.replace('\n', "\r").into_bytes(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            clean.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ];
        for bytes in forms {
            assert_eq!(decode(bytes).unwrap(), clean);
        }
    }

    #[test]
    fn another_encoding_is_refused_with_its_line() {
        let error = decode(b"one\ncaf\xE9\n".to_vec()).unwrap_err().to_string();
        assert!(error.starts_with("2: this is not UTF-8"), "{error}");
    }
}
