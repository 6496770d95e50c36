//! A Modelfile, from which `ollama create` makes a model of a GGUF file.
//!
//! Ollama's templates are in Go's language. This one is put together from the text that the model's own
//! template writes around each message.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::answering::Rules;
use crate::chat::{ChatTemplate, Conversation, PROBE, Sources, message};
use crate::console::{note, quoted, say};
use crate::destination::NewFile;
use crate::folder;
use crate::model::Model;
use crate::vocabulary::Vocabulary;

/// `body`, under a line that tells whether it has been edited since.
fn with_heading(body: &str) -> String {
    format!("# Written by msamp export ({:08x}).\n{body}", crc32fast::hash(body.as_bytes()))
}

fn is_unedited(file: &[u8]) -> bool {
    let text = String::from_utf8_lossy(file);
    text.split_once('\n').is_some_and(|(_, body)| with_heading(body) == text)
}

/// Writes `NAME.Modelfile` beside `NAME.gguf`. One that the user has edited stays, and so does any without `overwrite`.
pub fn write_modelfile(
    gguf: &Path,
    model: &Model,
    vocabulary: &Vocabulary,
    template: Option<&ChatTemplate>,
    rules: &Rules,
    overwrite: bool,
) -> Result<()> {
    let path = gguf.with_extension("Modelfile");
    let text = modelfile(gguf, model, vocabulary, template, rules).map(|body| with_heading(&body));
    let Ok(text) =
        text.inspect_err(|error| note!("warning: there is no Modelfile for Ollama: {error:#}"))
    else {
        return Ok(());
    };
    match std::fs::read(&path) {
        Ok(old) if old == text.as_bytes() => {}
        Ok(old) if !(overwrite && is_unedited(&old)) => {
            note!("warning: {} is there already, and stays as it is", path.display());
            return Ok(());
        }
        _ => NewFile::claim(&path, overwrite, &[gguf.to_owned()])?
            .publish(|path| folder::write(path, &text))?,
    }
    say!("or: ollama create my-model -f {}", quoted(&path));
    Ok(())
}

fn modelfile(
    gguf: &Path,
    model: &Model,
    vocabulary: &Vocabulary,
    template: Option<&ChatTemplate>,
    rules: &Rules,
) -> Result<String> {
    let name =
        gguf.file_name().and_then(|name| name.to_str()).context("the file's name is not text")?;
    let mut text = format!("FROM {}\n", value(&format!("./{name}"))?);
    let go = match Sources::for_chats(model.text_files())? {
        Some(_) => go_template(template.context("the chat template cannot be read")?, vocabulary)?,
        None => bare_template(vocabulary),
    };
    text += &format!("TEMPLATE \"\"\"{go}\"\"\"\n");
    let of_tokens = rules.stop_tokens.iter().map(|&id| vocabulary.decode(&[id]));
    for stop in of_tokens.chain(rules.stop_strings.iter().cloned().map(Ok)) {
        text += &format!("PARAMETER stop {}\n", value(&stop?)?);
    }
    // Ollama's own defaults are to draw, and to penalise the repeats that JSON and code are made of.
    let draws = rules.config["do_sample"] == true;
    let settings = [
        ("temperature", "temperature", if draws { 1.0 } else { 0.0 }),
        ("top_k", "top_k", 50.0),
        ("top_p", "top_p", 1.0),
        ("min_p", "min_p", 0.0),
        ("repeat_penalty", "repetition_penalty", 1.0),
    ];
    for (name, source, usual) in settings {
        let given = rules.config[source].as_f64().filter(|_| draws || name == "repeat_penalty");
        text += &format!("PARAMETER {name} {}\n", given.unwrap_or(usual));
    }
    Ok(text)
}

/// A Modelfile has no escapes, so some text cannot be written in one.
fn value(text: &str) -> Result<String> {
    ensure!(
        !text.contains("\"\"\"") && !text.contains("\"\n") && !text.ends_with('"'),
        "it cannot hold {text:?}"
    );
    Ok(if text.contains(['"', '\n']) {
        format!("\"\"\"{text}\"\"\"")
    } else {
        format!("\"{text}\"")
    })
}

/// `text` as an action of Go's, in which nothing is a tag or ends the Modelfile's quotes.
fn constant(text: &str) -> String {
    let spelt = |c: char| match c {
        '\\' | '\n' => c.escape_default().to_string(),
        _ if c == '"' || !c.is_ascii_graphic() && !c.is_alphanumeric() && c != ' ' => {
            format!("\\U{:08x}", c as u32)
        }
        _ => c.to_string(),
    };
    if text.is_empty() {
        String::new()
    } else {
        format!("{{{{ \"{}\" }}}}", String::from_iter(text.chars().map(spelt)))
    }
}

/// What the template writes around the messages of a chat of `turns`, as actions.
fn pieces(
    template: &ChatTemplate,
    vocabulary: &Vocabulary,
    has_system: bool,
    turns: usize,
) -> Result<Vec<String>> {
    let (turn, system) = (format!("{}t", *PROBE), format!("{}s", *PROBE));
    let roles = ["user", "assistant"].into_iter().cycle().take(turns);
    let first = has_system.then(|| message("system", &system));
    let messages: Vec<_> =
        first.into_iter().chain(roles.map(|role| message(role, &turn))).collect();
    let text = template.render(&Conversation::default(), &messages, true)?.text;
    // Ollama adds the tokenizer's own opening.
    let text = text.strip_prefix(&vocabulary.decode(&vocabulary.opening)?).unwrap_or(&text);
    let actions =
        |piece: &str| Vec::from_iter(piece.split(&system).map(constant)).join("{{ $.System }}");
    let pieces: Vec<_> = text.split(&turn).map(actions).collect();
    ensure!(pieces.len() == turns + 1, "the chat template does not write each message once");
    Ok(pieces)
}

/// Messages pass as they are, and each answer ends a text.
fn bare_template(vocabulary: &Vocabulary) -> String {
    let end = constant(vocabulary.named.get("eos_token").map_or("", String::as_str));
    r#"{{ range .Messages }}{{ .Content }}{{ if eq .Role "assistant" }}"#.to_owned()
        + &end
        + "{{ end }}{{ end }}"
}

fn go_template(template: &ChatTemplate, vocabulary: &Vocabulary) -> Result<String> {
    let variant = |has_system: bool| {
        let (alone, among) = (
            pieces(template, vocabulary, has_system, 1)?,
            pieces(template, vocabulary, has_system, 5)?,
        );
        let [first, to_answer, to_question, _, to_last, _] = &among[..] else {
            anyhow::bail!("a turn is missing")
        };
        let (only, asking) = (&alone[0], &alone[1]);
        Ok(format!(
            "{{{{- $first := true }}}}{{{{ range $index, $message := .Messages }}}}
{{{{- $last := eq (len (slice $.Messages $index)) 1 }}}}
{{{{- if eq .Role \"assistant\" }}}}{{{{ .Content }}}}
{{{{- else if ne .Role \"system\" }}}}
{{{{- if and $first $last }}}}{only}
{{{{- else if $first }}}}{first}
{{{{- else if $last }}}}{to_last}
{{{{- else }}}}{to_question}{{{{ end }}}}
{{{{- .Content }}}}{{{{ $first = false }}}}
{{{{- if $last }}}}{asking}{{{{ else }}}}{to_answer}{{{{ end }}}}
{{{{- end }}}}{{{{ end }}}}"
        ))
    };
    let without = variant(false)?;
    // Some templates refuse a system message.
    Ok(match variant(true) {
        Ok(with) => {
            format!("{{{{- if .System }}}}\n{with}\n{{{{- else }}}}\n{without}\n{{{{- end }}}}")
        }
        Err(_) => without,
    })
}
