//! Tool calls and their results, in the form that a template takes.

use anyhow::{Context, Result};
use minijinja::value::ValueKind;
use minijinja::{Value, context};

use super::conversation::{field, is_result, joined, object, text_of, with};
use super::python::json;
use super::template::PROBE;
use super::{ChatTemplate, Conversation, message};

/// What a template does right with, found by trying. A record's values go to it as they are wherever they
/// can, as in transformers. By default, arguments become objects and results become text.
#[derive(Clone, Copy, Default)]
pub(super) struct ToolForms {
    /// Whether it writes calls only if their message's content is `None`.
    needs_no_content: bool,
    takes_argument_strings: bool,
    needs_argument_strings: bool,
    takes_object_results: bool,
    takes_list_results: bool,
    /// Whether a result may be a number, or a list that is not one of text parts.
    takes_any_result: bool,
}

/// Some templates insist on an id of nine characters.
const ID: &str = "abcdefghi";

impl ChatTemplate {
    /// The text of a call with `arguments`, and of any `result`. It is empty if the template fails.
    fn tool_exchange(&self, content: Value, arguments: Value, result: Option<Value>) -> String {
        let function = context! { name => "probe", arguments };
        let calls = vec![context! { id => ID, type => "function", function }];
        let call = context! { role => "assistant", content, tool_calls => calls };
        let result = result.map(
            |content| context! { role => "tool", content, name => "probe", tool_call_id => ID },
        );
        let messages: Vec<_> = [message("user", "?"), call].into_iter().chain(result).collect();
        self.render(&Conversation::default(), &messages, false)
            .map(|whole| whole.text)
            .unwrap_or_default()
    }

    /// Its forms, and the text of a whole exchange in them.
    pub(super) fn find_tool_forms(&self) -> (ToolForms, String) {
        let (as_object, as_string) =
            (context! { key => *PROBE }, format!("{{\"key\":\"{}\"}}", *PROBE));
        let takes = |content: Value| {
            let text = |arguments: Value| self.tool_exchange(content.clone(), arguments, None);
            [
                text(as_object.clone()).contains(&*PROBE),
                text(as_string.as_str().into()).contains(&as_string),
            ]
        };
        let needs_no_content = takes("".into()) == [false; 2] && takes(().into()) != [false; 2];
        let content = if needs_no_content { Value::from(()) } else { "".into() };
        let [objects, strings] = takes(content.clone());
        let exchange = |result: Value| {
            let arguments = if objects {
                context! { key => 1 }
            } else {
                "{}".into()
            };
            self.tool_exchange(content.clone(), arguments, Some(result))
        };
        let forms = ToolForms {
            needs_no_content,
            takes_argument_strings: strings,
            needs_argument_strings: strings && !objects,
            takes_object_results: exchange(as_object.clone()).contains(&*PROBE),
            takes_list_results: exchange(vec![as_object.clone()].into()).contains(&*PROBE),
            takes_any_result: true,
        };
        (forms, exchange("!".into()))
    }
}

impl ToolForms {
    pub fn apply(self, chat: &mut Conversation) -> Result<()> {
        for (index, message) in chat.messages.iter_mut().enumerate() {
            let (role, content) = (text_of(message, "role"), field(message, "content"));
            if is_result(&role) {
                let result = match role == "tool" || self.takes_any_result {
                    true => self.result(content),
                    false => joined(&content).map(Value::from),
                };
                *message = with(
                    message,
                    "content",
                    result.with_context(|| format!("message {}", index + 1))?,
                );
            }
            if field(message, "tool_calls").is_true() {
                let calls = field(message, "tool_calls").try_iter()?.map(|call| self.call(call));
                *message = with(message, "tool_calls", calls.collect::<Value>());
                if self.needs_no_content && text_of(message, "content").trim().is_empty() {
                    *message = with(message, "content", ());
                }
            }
        }
        Ok(())
    }

    fn call(self, call: Value) -> Value {
        let function = field(&call, "function");
        let given = field(&function, "arguments");
        let arguments = match (object(&given), given.kind()) {
            (None, _) => return call,
            (_, ValueKind::String) if self.takes_argument_strings => given,
            (Some(parsed), _) if self.needs_argument_strings => json(&parsed).into(),
            (Some(parsed), _) => parsed,
        };
        let call = with(&call, "function", with(&function, "arguments", arguments));
        // Templates that take strings also print the type.
        let lacks_type = self.takes_argument_strings && field(&call, "type").is_undefined();
        if lacks_type { with(&call, "type", "function") } else { call }
    }

    fn result(self, content: Value) -> Result<Value> {
        let is_part = |item: Value| {
            !text_of(&item, "type").is_empty() && field(&item, "text").as_str().is_some()
        };
        let is_data = content.kind() == ValueKind::Seq
            && self.takes_any_result
            && !(content.is_true() && content.try_iter()?.all(is_part));
        Ok(match content.kind() {
            ValueKind::Map if self.takes_object_results => content,
            ValueKind::Seq if is_data && self.takes_list_results => content,
            ValueKind::Map => json(&content).into(),
            ValueKind::Number | ValueKind::Bool if self.takes_any_result => json(&content).into(),
            _ if is_data => json(&content).into(),
            _ => joined(&content)?.into(),
        })
    }
}
