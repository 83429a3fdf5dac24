//! Reads and writes AMD GPU code objects: ELF, metadata, offload bundles, URIs and kernel names.

pub mod bundle;
pub mod elf;
pub mod host_library;
pub mod loaded_image;
pub mod metadata;
pub mod names;
pub mod uri;
pub mod writer;

use std::ops::Range;
use std::sync::Arc;

/// The bytes of an ELF file, shared by the loads of that file on several agents.
pub type SharedBytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// The properties of a loaded code object, as the loader reports them.
#[derive(Clone, Debug, Default)]
pub struct LoadInfo {
    /// The `hsa_agent_t` handle.
    pub agent: u64,
    /// The `hsa_executable_t` handle.
    pub executable: u64,
    /// The address range of the loaded image.
    pub address_range: Range<u64>,
    /// A loaded address minus the corresponding address in the ELF file.
    pub load_delta: i64,
    /// The source of the file, in the syntax of [`uri::CodeObjectUri`].
    pub uri: String,
}
