//! What all of a run's chats have in common. The saved template assumes it, so that the model is asked as it
//! was taught.

use std::collections::BTreeMap;

use minijinja::value::ValueKind;

use super::{ChatTemplate, Conversation, Sources, text_of};

#[derive(Clone, Default, PartialEq)]
pub struct Defaults {
    system: Option<String>,
    /// Each variable of the template, with its value in Jinja.
    variables: BTreeMap<String, String>,
}

/// A Jinja string, in which no reader of tags finds one.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace("{%", "{\" ~ \"%")
}

impl Defaults {
    pub fn of(chat: &Conversation, template: &ChatTemplate) -> Self {
        let system = chat.messages.first().filter(|first| text_of(first, "role") == "system");
        // In the template, such text would become the token.
        let system = system
            .map(|first| text_of(first, "content"))
            .filter(|text| !template.spells_turn_token(text));
        let is_name = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphabetic())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        let read =
            chat.variables.iter().filter(|(name, _)| is_name(name) && template.mentions(name));
        let variables = read.filter_map(|(name, value)| {
            let literal = match value.kind() {
                ValueKind::String => quoted(value.as_str()?),
                ValueKind::Bool | ValueKind::Number => serde_json::to_string(value).ok()?,
                _ => return None,
            };
            Some((name.clone(), literal))
        });
        Self { system, variables: variables.collect() }
    }

    /// What this and `other` agree on.
    pub fn shared_with(mut self, other: &Self) -> Self {
        self.system = self.system.filter(|text| Some(text) == other.system.as_ref());
        self.variables.retain(|name, value| other.variables.get(name) == Some(value));
        self
    }

    /// `None` if there are none.
    pub fn description(&self) -> Option<String> {
        let variables = self.variables.iter().map(|(name, value)| format!("{name} = {value}"));
        let all: Vec<_> =
            self.system.iter().map(|_| "the system message".to_owned()).chain(variables).collect();
        (!all.is_empty()).then(|| all.join(", "))
    }

    /// `sources`, which assume these wherever a chat has nothing in their place.
    pub fn applied_to(&self, sources: &Sources) -> Sources {
        let mut head = String::new();
        for (name, value) in &self.variables {
            head += &format!(
                "{{% if {name} is not defined %}}{{% set {name} = {value} %}}{{% endif %}}\n"
            );
        }
        if let Some(system) = &self.system {
            head += &format!(
                "{{% if messages and messages[0]['role'] not in ['system', 'developer'] %}}\
                 {{% set messages = [{{'role': 'system', 'content': {}}}] + messages %}}{{% endif %}}\n",
                quoted(system)
            );
        }
        let with_head = |source: &String| format!("{head}{source}");
        Sources {
            default: with_head(&sources.default),
            tool_use: sources.tool_use.as_ref().map(with_head),
        }
    }
}
