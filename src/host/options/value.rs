//! Option kinds, and the parser for the value of each kind.

use std::ffi::{CString, OsString};
use std::io;

use crate::abi;

/// One option that a plugin takes.
#[derive(Clone, Debug)]
pub struct OptionInfo {
    /// The key, in lower case.
    pub name: String,
    /// The type of its value.
    pub kind: OptionKind,
    /// One line of help.
    pub about: String,
    /// The value when none is given.
    pub default: Option<String>,
}

/// The type of an option's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OptionKind {
    /// Any text.
    Text,
    /// An integer.
    Integer,
    /// On or off.
    Flag,
    /// A time with its unit.
    Duration,
    /// A number of bytes.
    Size,
    /// A file's path.
    Path,
    /// A regular expression.
    Pattern,
}

#[derive(Clone, Debug)]
pub(crate) struct OptionValue {
    pub text: CString,
    pub number: i64,
    pub pattern: Option<regex::Regex>,
}

/// Why the text of an option is not a valid value.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ValueError {
    #[error("it needs a value: ={}", .0.placeholder())]
    Missing(OptionKind),
    #[error("{text:?} is not {expected}")]
    Malformed { text: String, expected: &'static str },
    #[error("{text:?} is not a regular expression: {cause}")]
    InvalidPattern { text: String, cause: String },
    #[error("the value contains a NUL byte")]
    ContainsNul,
    #[error("{text:?}: {cause}")]
    InvalidPath { text: String, cause: io::Error },
    #[error("{0:?} is not UTF-8")]
    NonUtf8Path(OsString),
    #[error(
        "{0:?} is not a placeholder; write %p (process), %h (host), %r (rank), or %% for a \
         percent sign"
    )]
    UnknownPlaceholder(String),
}

impl OptionValue {
    pub fn text(&self) -> &str {
        self.text.to_str().expect("`text` was created from a `String`")
    }
}

impl OptionKind {
    pub(crate) fn from_raw(kind: u32) -> Option<Self> {
        Some(match kind {
            abi::OPTION_TEXT => Self::Text,
            abi::OPTION_INTEGER => Self::Integer,
            abi::OPTION_FLAG => Self::Flag,
            abi::OPTION_DURATION => Self::Duration,
            abi::OPTION_SIZE => Self::Size,
            abi::OPTION_PATH => Self::Path,
            abi::OPTION_PATTERN => Self::Pattern,
            _ => return None,
        })
    }

    /// The placeholder for the value in help text.
    pub fn placeholder(self) -> &'static str {
        match self {
            Self::Text => "TEXT",
            Self::Integer => "N",
            Self::Flag => "on|off",
            Self::Duration => "TIME",
            Self::Size => "SIZE",
            Self::Path => "PATH",
            Self::Pattern => "REGEX",
        }
    }

    pub(crate) fn parse(self, input: Option<&str>) -> Result<OptionValue, ValueError> {
        let mut text = match (self, input) {
            (Self::Flag, None) => "on".to_owned(),
            (Self::Text, Some(text)) => text.to_owned(),
            (_, None | Some("")) => return Err(ValueError::Missing(self)),
            (_, Some(text)) => text.to_owned(),
        };
        let mut pattern = None;
        let lowercase = text.to_lowercase();
        let (number, expected) = match self {
            Self::Text => (Some(0), ""),
            Self::Integer => (lowercase.parse().ok(), "an integer"),
            Self::Flag => (parse_flag(&lowercase).map(i64::from), "on or off"),
            Self::Duration => (
                humantime::parse_duration(&lowercase)
                    .ok()
                    .and_then(|time| time.as_nanos().try_into().ok()),
                "a time such as 500ms or 2s",
            ),
            Self::Size => (
                parse_size::parse_size(&lowercase).ok().and_then(|size| size.try_into().ok()),
                "a size such as 4096 or 4KiB",
            ),
            Self::Pattern => {
                // The `regex` error spans several lines, of which the last is the cause.
                let cause = |error: regex::Error| {
                    error.to_string().lines().last().unwrap_or_default().replace("error: ", "")
                };
                pattern = Some(regex::Regex::new(&text).map_err(|error| {
                    ValueError::InvalidPattern { text: text.clone(), cause: cause(error) }
                })?);
                (Some(0), "")
            }
            Self::Path => {
                text = make_path_absolute(&text)?;
                (Some(0), "")
            }
        };
        let number =
            number.ok_or_else(|| ValueError::Malformed { text: text.clone(), expected })?;
        Ok(OptionValue {
            text: CString::new(text).map_err(|_| ValueError::ContainsNul)?,
            number,
            pattern,
        })
    }
}

/// Parses a lowercase boolean, such as `on` or `false`.
pub fn parse_flag(text: &str) -> Option<bool> {
    match text {
        "on" | "true" | "yes" | "1" => Some(true),
        "off" | "false" | "no" | "0" => Some(false),
        _ => None,
    }
}

/// Makes `text` absolute, because the application may change its working directory. Also expands
/// `~/`, which a shell does not do after `key=`.
pub(crate) fn make_path_absolute(text: &str) -> Result<String, ValueError> {
    let path = match text.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => text.into(),
    };
    let path = std::path::absolute(path)
        .map_err(|cause| ValueError::InvalidPath { text: text.into(), cause })?;
    path.into_os_string().into_string().map_err(ValueError::NonUtf8Path)
}

#[cfg(test)]
mod tests {
    use super::OptionKind::*;

    #[test]
    fn numeric_values_accept_units_and_any_case() {
        for (kind, text, number) in [
            (Integer, Some("-12"), -12),
            (Flag, None, 1),
            (Flag, Some("Off"), 0),
            (Flag, Some("TRUE"), 1),
            (Duration, Some("1.5s"), 1_500_000_000),
            (Duration, Some("20 MS"), 20_000_000),
            (Size, Some("4KiB"), 4096),
            (Size, Some("2 mb"), 2_000_000),
        ] {
            assert_eq!(kind.parse(text).unwrap().number, number, "{text:?}");
        }
    }

    #[test]
    fn errors_name_the_expected_format() {
        assert_eq!(
            Duration.parse(Some("5")).unwrap_err().to_string(),
            "\"5\" is not a time such as 500ms or 2s"
        );
        assert_eq!(
            Integer.parse(Some("1.5")).unwrap_err().to_string(),
            "\"1.5\" is not an integer"
        );
        assert_eq!(Path.parse(Some("")).unwrap_err().to_string(), "it needs a value: =PATH");
    }
}
