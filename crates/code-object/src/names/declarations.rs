//! Rewrites the template parameter declarations that `cpp_demangle` cannot parse.
//!
//! Clang mangles a declaration into a name for a constrained parameter (`Tk`), for a template
//! template parameter (`Tt`), and for each explicit template parameter of a lambda (`Ty`). Deleting
//! one would shift the indices of later substitutions. So it becomes one non-type declaration
//! (`Tn`) for each type in it, which the library parses and does not print.

use cpp_demangle::Symbol;

/// Limits the constraints and types of one name, since each may take a pass over all of it.
const MAX_PASSES: usize = 128;
/// Limits the nesting of template template parameters.
const MAX_TEMPLATE_DEPTH: u32 = 8;

/// Returns `None` if `name` has no such declaration, or one that cannot be rewritten.
pub fn rewrite_declarations(name: &str) -> Option<String> {
    let mut scanner = Scanner { name, rest: name, remaining_passes: MAX_PASSES };
    let mut output = String::new();
    while let Some(character) = scanner.rest.chars().next() {
        let (start, mut types) = (scanner.rest, Vec::new());
        if scanner.consume("Ul") && scanner.parse_declarations(&mut types) {
            // The library accepts no declaration in a lambda's signature.
            if !types.is_empty() {
                return None;
            }
            output.push_str("Ul");
            continue;
        }
        scanner.rest = start;
        types.clear();
        let is_unsupported = start.starts_with("Tk") || start.starts_with("Tt");
        if is_unsupported && scanner.parse_declaration(&mut types).is_some() {
            // A preceding `Tp` needs a declaration even if `types` is empty.
            output.push_str("Tni");
            output.extend(types.iter().flat_map(|mangled_type| ["Tn", mangled_type]));
        } else {
            output.push(character);
            scanner.rest = &start[character.len_utf8()..];
        }
    }
    (output != name).then_some(output)
}

/// Each `parse_` method appends to `types` the mangled types that add substitutions.
struct Scanner<'a> {
    name: &'a str,
    rest: &'a str,
    remaining_passes: usize,
}

impl<'a> Scanner<'a> {
    fn consume(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn take_bytes(&mut self, length: usize) -> Option<&'a str> {
        let (taken, rest) = self.rest.split_at_checked(length)?;
        self.rest = rest;
        Some(taken)
    }

    /// Returns whether there was at least one declaration.
    fn parse_declarations(&mut self, types: &mut Vec<String>) -> bool {
        let start = self.rest;
        let mut end = start;
        while self.parse_declaration(types).is_some() {
            end = self.rest;
        }
        self.rest = end;
        end.len() < start.len()
    }

    fn parse_declaration(&mut self, types: &mut Vec<String>) -> Option<()> {
        let mut template_depth = 0;
        loop {
            self.consume("Tp");
            match self.take_bytes(2)? {
                "Ty" => {}
                "Tn" => self.parse_type(types)?,
                "Tk" => self.parse_constraint(types)?,
                "Tt" if template_depth < MAX_TEMPLATE_DEPTH => template_depth += 1,
                _ => return None,
            }
            while template_depth > 0 && self.consume("E") {
                template_depth -= 1;
            }
            if template_depth == 0 {
                return Some(());
            }
        }
    }

    /// Parses a concept's name and its template arguments.
    fn parse_constraint(&mut self, types: &mut Vec<String>) -> Option<()> {
        self.remaining_passes = self.remaining_passes.checked_sub(1)?;
        let is_nested = self.consume("N");
        let is_in_std = self.consume("St");
        let scope = if is_in_std { "St" } else { self.take_substitution().unwrap_or_default() };
        let mut identifiers = Vec::new();
        while (is_nested || identifiers.is_empty() && (is_in_std || scope.is_empty()))
            && let Some(identifier) = self.take_identifier()
        {
            identifiers.push(identifier);
        }
        // A concept's own name is a substitution only if it has template arguments.
        let has_arguments = self.consume("I");
        if !has_arguments {
            identifiers.pop()?;
        }
        match identifiers[..] {
            [] => {}
            [identifier] if is_in_std || scope.is_empty() => {
                types.push([scope, identifier].concat())
            }
            _ => types.push(format!("N{scope}{}E", identifiers.concat())),
        }
        while has_arguments && !self.consume("E") {
            let is_literal = self.consume("L");
            self.parse_type(types)?;
            if is_literal {
                self.rest = self.rest.split_once('E')?.1;
            }
        }
        (!is_nested || self.consume("E")).then_some(())
    }

    fn take_substitution(&mut self) -> Option<&'a str> {
        let is_index_digit = |digit: char| digit.is_ascii_digit() || digit.is_ascii_uppercase();
        let rest = self.rest.strip_prefix('S')?.trim_start_matches(is_index_digit);
        self.take_bytes(self.rest.len() - rest.strip_prefix('_')?.len())
    }

    /// Takes an identifier with its length prefix.
    fn take_identifier(&mut self) -> Option<&'a str> {
        let digit_count = self.rest.find(|character: char| !character.is_ascii_digit())?;
        let length: usize = self.rest[..digit_count].parse().ok()?;
        self.take_bytes(length.checked_add(digit_count)?)
    }

    /// Uses the library to find the end of the type. It parses exactly two types in the symbol of a
    /// construction vtable, and the first here defines every substitution that the second may use.
    fn parse_type(&mut self, types: &mut Vec<String>) -> Option<()> {
        self.remaining_passes = self.remaining_passes.checked_sub(1)?;
        let placeholders = "1a".repeat(1 + self.name.len() - self.rest.len());
        let symbol = format!("_ZTC1aI{placeholders}E0_{}", self.rest);
        let (_, tail) = Symbol::with_tail(&symbol).ok()?;
        let mangled_type = self.take_bytes(self.rest.len().checked_sub(tail.len())?)?;
        // A type of one letter is a builtin, which is never a substitution.
        if mangled_type.len() > 1 {
            types.push(mangled_type.into());
        }
        Some(())
    }
}
