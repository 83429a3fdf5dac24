//! Parses and formats `NAME[:key=value,…]`, the syntax of `-p` and `AQLHOOK_PLUGINS`.

use std::fmt;

use crate::host::Error;

/// A plugin and its options, before either has been checked.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Spec {
    /// A plugin's name, or the path of its library.
    pub plugin: String,
    /// Keys in lower case, each with its value if it has one.
    pub options: Vec<(String, Option<String>)>,
}

impl Spec {
    /// Parses a list of specs that are separated by semicolons or newlines.
    ///
    /// Whitespace around each token is ignored. A name or value that starts with `"` or `'` extends
    /// to the matching quote, and a doubled quote is a literal one. A backslash is literal, so
    /// regular expressions need no escaping.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, Error> {
        let (mut parser, mut specs) = (SpecParser(text), Vec::new());
        while !parser.0.is_empty() {
            let spec = parser.parse_spec().map_err(|cause| Error::Syntax {
                text: text.trim().escape_debug().to_string(),
                cause,
            })?;
            if let Some(spec) = spec {
                specs.push(spec);
            }
        }
        Ok(specs)
    }
}

/// Formats the spec so that [`Spec::parse_list`] returns an equal one.
impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_token(f, &self.plugin)?;
        for (index, (key, value)) in self.options.iter().enumerate() {
            write!(f, "{}{key}", if index == 0 { ':' } else { ',' })?;
            if let Some(value) = value {
                f.write_str("=")?;
                write_token(f, value)?;
            }
        }
        Ok(())
    }
}

fn write_token(f: &mut fmt::Formatter<'_>, token: &str) -> fmt::Result {
    if token.contains(|character: char| character.is_whitespace() || ",:;\"'".contains(character)) {
        write!(f, "\"{}\"", token.replace('"', "\"\""))
    } else {
        f.write_str(token)
    }
}

/// A parser, with its remaining input.
struct SpecParser<'a>(&'a str);

impl SpecParser<'_> {
    /// Parses up to and including the next semicolon or newline.
    fn parse_spec(&mut self) -> Result<Option<Spec>, String> {
        let (plugin, mut delimiter) = self.parse_token(":")?;
        let mut options = Vec::new();
        while delimiter.is_some() {
            let (key, after_key) = self.parse_unquoted_token(",=");
            let mut value = None;
            delimiter = after_key;
            if after_key == Some('=') {
                let token;
                (token, delimiter) = self.parse_token(",")?;
                value = Some(token);
            }
            match (key.is_empty(), value) {
                (true, None) => {}
                (true, Some(value)) => return Err(format!("the value {value:?} has no key")),
                (false, value) => options.push((key.to_lowercase(), value)),
            }
        }
        match (plugin.is_empty(), options.is_empty()) {
            (true, true) => Ok(None),
            (true, false) => Err("there are options with no plugin before them".into()),
            (false, _) => Ok(Some(Spec { plugin, options })),
        }
    }

    /// Parses a token that may be quoted, and its delimiter, which is `None` at the spec's end.
    fn parse_token(&mut self, delimiters: &str) -> Result<(String, Option<char>), String> {
        self.0 = self
            .0
            .trim_start_matches(|character: char| character.is_whitespace() && character != '\n');
        let Some(quote) = self.0.chars().next().filter(|character| matches!(character, '"' | '\''))
        else {
            return Ok(self.parse_unquoted_token(delimiters));
        };
        let mut pieces = Vec::new();
        while let Some(rest) = self.0.strip_prefix(quote) {
            let (piece, after) =
                rest.split_once(quote).ok_or(format!("a {quote} is never closed"))?;
            pieces.push(piece);
            self.0 = after;
        }
        match self.parse_unquoted_token(delimiters) {
            (trailing, delimiter) if trailing.is_empty() => {
                Ok((pieces.join(&quote.to_string()), delimiter))
            }
            (trailing, _) => Err(format!("{trailing:?} follows a closing quote")),
        }
    }

    fn parse_unquoted_token(&mut self, delimiters: &str) -> (String, Option<char>) {
        let length = self
            .0
            .find(|character| {
                character == ';' || character == '\n' || delimiters.contains(character)
            })
            .unwrap_or(self.0.len());
        let (token, rest) = self.0.split_at(length);
        let mut rest = rest.chars();
        let delimiter = rest.next().filter(|delimiter| delimiters.contains(*delimiter));
        self.0 = rest.as_str();
        (token.trim().into(), delimiter)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn normalize_specs(text: &str) -> String {
        Spec::parse_list(text).unwrap().iter().map(Spec::to_string).collect::<Vec<_>>().join(";")
    }

    #[test]
    fn whitespace_key_case_and_empty_items_are_ignored() {
        for text in [
            "a;b:k=v,f",
            " a ;; b : K = v , , F ; ",
            "a:\r\n\r\nb:k='v',f,\r\n",
            "'a';b:k=\"v\" ,f",
        ] {
            assert_eq!(normalize_specs(text), "a;b:k=v,f", "{text:?}");
        }
    }

    #[test]
    fn values_may_contain_delimiters_and_quotes() {
        let specs = Spec::parse_list(r#"a:x=ns::f<\d+> g=1,y="a{1,3};""b""",z=' it''s '"#).unwrap();
        let values: Vec<_> =
            specs[0].options.iter().map(|(_, value)| value.as_deref().unwrap()).collect();
        assert_eq!(values, [r"ns::f<\d+> g=1", r#"a{1,3};"b""#, " it's "]);
    }

    #[test]
    fn errors_name_their_cause() {
        for (text, cause) in [
            ("a:k=\"v", "never closed"),
            ("a:k='v'w", "\"w\" follows"),
            ("a:=v", "has no key"),
            (":k=v", "no plugin"),
        ] {
            let error = Spec::parse_list(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn display_round_trips(
            plugin in "[a-z/:;,'\" \n=é]{1,8}",
            options in prop::collection::vec(("[a-z]{1,3}", prop::option::of("[a-z\\\\:;,'\" \n=é]{0,8}")), 0..3),
        ) {
            let spec = Spec { plugin, options };
            prop_assert_eq!(Spec::parse_list(&format!("{spec};{spec}")).unwrap(), [spec.clone(), spec]);
        }
    }
}
