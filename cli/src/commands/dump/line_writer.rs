//! Writes lines of named fields, as `key=value` pairs or as JSON objects.

use core::fmt::NumBuffer;
use std::fmt::{self, Write};

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum DumpFormat {
    /// One line of `key=value` pairs for each record
    #[default]
    Text,
    /// One JSON object for each record
    Jsonl,
}

pub struct LineBuffer {
    pub text: String,
    pub is_json: bool,
}

/// Writes the fields of one line, and terminates the line on drop.
pub struct LineWriter<'a>(&'a mut LineBuffer);

impl LineBuffer {
    #[inline]
    pub fn begin_line(&mut self, record: &str) -> LineWriter<'_> {
        match self.is_json {
            true => self.text.extend(["{\"record\":\"", record, "\""]),
            false => self.text.push_str(record),
        }
        LineWriter(self)
    }
}

impl LineWriter<'_> {
    /// Writes `key`, and returns the buffer to which the caller appends the value.
    #[inline(always)]
    pub fn write_key(&mut self, key: &str) -> &mut String {
        let LineBuffer { text, is_json } = self.0;
        text.push_str(if *is_json { ",\"" } else { " " });
        text.push_str(key);
        text.push_str(if *is_json { "\":" } else { "=" });
        text
    }

    #[inline(always)]
    pub fn write_number(&mut self, key: &str, value: impl Into<u64>) -> &mut Self {
        self.write_key(key).push_str(value.into().format_into(&mut NumBuffer::new()));
        self
    }

    #[inline(always)]
    pub fn write_extent(&mut self, key: &str, sizes: [impl Into<u64>; 3]) -> &mut Self {
        let separators = if self.0.is_json { ["[", ",", ",", "]"] } else { ["", "x", "x", ""] };
        let text = self.write_key(key);
        for (separator, size) in separators.into_iter().zip(sizes) {
            text.push_str(separator);
            text.push_str(size.into().format_into(&mut NumBuffer::new()));
        }
        text.push_str(separators[3]);
        self
    }

    /// Writes a value that needs no escaping. In JSON it is a string, so that no parser rounds an
    /// address.
    #[inline]
    pub fn write_unescaped(&mut self, key: &str, value: impl fmt::Display) -> &mut Self {
        let quote = if self.0.is_json { "\"" } else { "" };
        let _ = write!(self.write_key(key), "{quote}{value}{quote}");
        self
    }

    #[inline]
    pub fn write_hex(&mut self, key: &str, value: u64) -> &mut Self {
        self.write_unescaped(key, format_args!("{value:#x}"))
    }

    #[inline]
    pub fn write_bytes(&mut self, key: &str, bytes: &[u8]) -> &mut Self {
        self.write_unescaped(key, const_hex::encode(bytes))
    }

    /// Writes untrusted text from the capture, quoted and escaped.
    pub fn write_string(&mut self, key: &str, value: &str) -> &mut Self {
        match self.0.is_json {
            true => push_json_string(self.write_key(key), value),
            false => _ = write!(self.write_key(key), "{value:?}"),
        }
        self
    }

    /// Writes `fields`, which are already `key=value` pairs. For the text format only.
    #[inline]
    pub fn write_preformatted(&mut self, fields: impl fmt::Display) -> &mut Self {
        let _ = write!(self.0.text, " {fields}");
        self
    }
}

impl Drop for LineWriter<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.text.push_str(if self.0.is_json { "}\n" } else { "\n" });
    }
}

/// Appends a JSON string in printable ASCII. Plain JSON allows terminal control codes.
pub fn push_json_string(output: &mut String, text: &str) {
    output.push('"');
    for character in text.chars() {
        match character {
            '"' | '\\' => output.extend(['\\', character]),
            ' '..='~' => output.push(character),
            _ => {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    let _ = write!(output, "\\u{unit:04x}");
                }
            }
        }
    }
    output.push('"');
}
