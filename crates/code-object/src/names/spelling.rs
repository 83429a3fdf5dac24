//! Converts the GNU spelling that `cpp_demangle` prints to that of `llvm-cxxfilt`.

/// The casts that GNU prints before an integer literal, with the suffixes that LLVM prints instead.
const INTEGER_SUFFIXES: [(&str, &str); 5] = [
    ("(unsigned int)", "u"),
    ("(long)", "l"),
    ("(unsigned long)", "ul"),
    ("(long long)", "ll"),
    ("(unsigned long long)", "ull"),
];

/// Matches `prefix`, an integer and `suffix` at the start of `text`. Returns the integer and the
/// rest.
fn match_integer<'a>(text: &'a str, prefix: &str, suffix: &str) -> Option<(&'a str, &'a str)> {
    let text = text.strip_prefix(prefix)?;
    let digits = text.strip_prefix('-').unwrap_or(text);
    let rest = digits.trim_start_matches(|character: char| character.is_ascii_digit());
    if rest.len() == digits.len() {
        return None;
    }
    Some((&text[..text.len() - rest.len()], rest.strip_prefix(suffix)?))
}

/// GNU numbers lambdas from 1. LLVM leaves the first without a number, and then counts from 0.
fn convert_lambda_number(number: &str) -> String {
    let index = number.parse::<u64>().ok().and_then(|number| number.checked_sub(2));
    index.map_or_default(|index| index.to_string())
}

pub fn convert_to_llvm_spelling(mut text: &str) -> String {
    let mut output = String::with_capacity(text.len());
    // For each open lambda, the offset in `output` at which its number belongs.
    let mut lambda_offsets = Vec::new();
    while let Some(offset) = text.find(['>', '{', '(', ')', ' ', ':']) {
        output.push_str(&text[..offset]);
        text = &text[offset..];
        let match_literal = |(cast, suffix)| Some((match_integer(text, cast, "")?, suffix));
        text = if text.starts_with("> >") {
            output.push('>');
            &text[2..]
        } else if let Some(rest) = text.strip_prefix("{lambda(") {
            output.push_str("'lambda");
            lambda_offsets.push(output.len());
            output.push_str("'(");
            rest
        } else if let Some((number, rest)) = match_integer(text, ")#", "}")
            && let Some(lambda_offset) = lambda_offsets.pop()
        {
            output.insert_str(lambda_offset, &convert_lambda_number(number));
            output.push(')');
            rest
        } else if let Some((_, rest)) = match_integer(text, ":", "")
            && output.ends_with("auto")
        {
            rest
        } else if let Some(rest) = text.strip_prefix("{unnamed type#1}") {
            output.push_str("'unnamed'");
            rest
        } else if let Some((length, rest)) = match_integer(text, " __vector(", ")") {
            output.extend([" vector[", length, "]"]);
            rest
        } else if let Some(((value, rest), suffix)) =
            INTEGER_SUFFIXES.into_iter().find_map(match_literal)
        {
            output.extend([value, suffix]);
            rest
        } else {
            output.push_str(&text[..1]);
            &text[1..]
        };
    }
    output + text
}
