//! Conversations, and the text that a chat template makes of them.

mod answers;
mod conversation;
mod python;
mod sources;
mod template;

pub use conversation::{Conversation, list, message, text_of};
pub use sources::Sources;
pub use template::{ChatTemplate, without_generation_tags};
