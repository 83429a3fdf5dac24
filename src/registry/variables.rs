//! The device variables of a code object.

use std::collections::BTreeMap;

use aqlhook_code_object::elf;
use aqlhook_code_object::elf::VariableSymbol;

pub struct DeviceVariables {
    defined: BTreeMap<String, VariableSymbol>,
    /// The variables that the code object declares `extern`.
    pub(crate) undefined: Vec<String>,
}

impl DeviceVariables {
    pub fn new(file: &[u8]) -> Self {
        let (mut defined, mut undefined) = (BTreeMap::new(), Vec::new());
        // HIP marks each compilation with a byte that nothing uses.
        for (name, variable) in
            elf::iter_variables(file).filter(|(name, _)| !name.starts_with("__hip_cuid"))
        {
            match variable {
                Some(variable) => _ = defined.insert(name, variable),
                None if undefined.contains(&name) => {}
                None => undefined.push(name),
            }
        }
        Self { defined, undefined }
    }

    /// The address of the variable `name` in the file.
    pub(crate) fn find_address(&self, name: &str) -> Option<u64> {
        self.defined.get(name).map(|variable| variable.address)
    }

    /// A variable that both define, and whose two copies could come to differ.
    pub(crate) fn find_mutable_duplicate(&self, original: &Self) -> Option<&str> {
        let is_duplicate = |name: &&String| {
            original.defined.get(*name).is_some_and(|variable| variable.is_mutable)
        };
        self.defined.keys().find(is_duplicate).map(String::as_str)
    }
}
