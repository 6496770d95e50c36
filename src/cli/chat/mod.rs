//! Conversations, and the text that a chat template makes of them.

mod answers;
mod conversation;
mod python;
mod template;

pub use conversation::{Conversation, list, message, text_of};
pub use template::{ChatTemplate, without_generation_tags};
