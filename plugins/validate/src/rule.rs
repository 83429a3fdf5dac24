//! The rules, and their names in findings and options.

use std::fmt;

use aqlhook::Result;

macro_rules! rules {
    ($($rule:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Rule { $($rule,)* }

        const NAMES: &[(Rule, &str)] = &[$((Rule::$rule, $name),)*];
    };
}

rules! {
    PacketType = "packet-type",
    VendorFormat = "vendor-format",
    Reserved = "reserved",
    Dimensions = "dimensions",
    EmptyGrid = "empty-grid",
    WorkgroupSize = "workgroup-size",
    LdsLimit = "lds-limit",
    SegmentSize = "segment-size",
    Kernel = "kernel",
    Kernarg = "kernarg",
    Signal = "signal",
    EndlessBarrier = "endless-barrier",
}

impl Rule {
    pub fn parse_list(text: &str) -> Result<Vec<Self>> {
        let words =
            text.split(|character: char| character.is_whitespace() || "+,|".contains(character));
        words.filter(|word| !word.is_empty()).map(Self::parse).collect()
    }

    fn parse(word: &str) -> Result<Self> {
        let normalized = word.to_lowercase().replace('_', "-");
        let found = NAMES.iter().find(|(_, name)| *name == normalized);
        found.map(|(rule, _)| *rule).ok_or_else(|| {
            let choices = Vec::from_iter(NAMES.iter().map(|(_, name)| *name)).join(", ");
            format!("there is no rule {word:?}; the choices are {choices}").into()
        })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAMES[*self as usize].1)
    }
}
