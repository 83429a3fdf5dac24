//! The names of unloaded kernels, to identify one that is launched after its unload.

use std::collections::VecDeque;

use aqlhook::CodeObject;

/// The names of this many code objects' kernels are kept.
const MAX_CODE_OBJECTS: usize = 16;

/// Addresses and printable names, for the newest code object first. It holds no `Kernel`, which
/// would keep the whole code object in memory.
#[derive(Default)]
pub struct UnloadedKernels(VecDeque<Vec<(u64, String)>>);

impl UnloadedKernels {
    pub fn add_code_object(&mut self, code_object: &CodeObject) {
        let names = code_object.kernels().map(|kernel| (kernel.object(), kernel.to_string()));
        self.0.push_front(names.collect());
        self.0.truncate(MAX_CODE_OBJECTS);
    }

    pub fn find_name(&self, kernel_object: u64) -> Option<&str> {
        let (_, name) = self.0.iter().flatten().find(|(address, _)| *address == kernel_object)?;
        Some(name)
    }
}
