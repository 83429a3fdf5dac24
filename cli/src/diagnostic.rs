//! Prints the program's warnings and errors to stderr.

use std::io::Write;

/// Prints `aqlhook: {text}`. Unlike `eprintln!`, this does not panic if stderr is full or closed.
pub fn print_message(text: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("aqlhook: {text}\n").as_bytes());
}
