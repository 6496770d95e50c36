//! The `msamp` program, run as a user runs it, on the tiny models.

mod chats;
mod export;
mod files;
mod generate;
mod hub;
mod memory;
mod models;
mod records;
mod run;
mod support;
