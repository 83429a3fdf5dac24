//! Reads symbols from the loaded image of a code object, which has no section headers.

use object::LittleEndian as LE;
pub use object::Pod;
use object::elf::{self, Dyn64, DynamicTag, FileHeader64, ProgramHeader64, Sym64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader, Sym};

/// The tables that a linker may put directly after the symbol table, whose size has no tag.
const TAGS_AFTER_SYMTAB: [DynamicTag; 4] =
    [elf::DT_HASH, elf::DT_GNU_HASH, elf::DT_STRTAB, elf::DT_VERSYM];

/// The address space that contains an image. Values are copied out, because a GPU may write to the
/// image concurrently.
pub trait ImageMemory {
    /// Yields the consecutive values from `address` to the end of its mapping, if it is mapped.
    fn iter_values<T: Pod>(&self, address: u64) -> impl Iterator<Item = T>;
}

/// A code object whose segments have been loaded into `M`.
pub struct LoadedImage<'a, M> {
    memory: &'a M,
    base_address: u64,
    header: FileHeader64<LE>,
}

impl<'a, M: ImageMemory> LoadedImage<'a, M> {
    /// Returns `None` unless there is an AMDGPU ELF header at `base_address`.
    pub fn parse(memory: &'a M, base_address: u64) -> Option<Self> {
        let header: FileHeader64<LE> = memory.iter_values(base_address).next()?;
        (header.e_ident.magic == elf::ELFMAG && header.e_machine(LE) == elf::EM_AMDGPU)
            .then_some(Self { memory, base_address, header })
    }

    /// Returns the dynamic symbol of the descriptor at `kernel_object`, without `.kd`.
    pub fn find_kernel_name(&self, kernel_object: u64) -> Option<String> {
        let dynamic_segment = self
            .iter_values::<ProgramHeader64<LE>>(self.header.e_phoff(LE))
            .take(self.header.e_phnum(LE).into())
            .find(|segment| segment.p_type(LE) == elf::PT_DYNAMIC)?;
        let entries: Vec<Dyn64<LE>> = self
            .iter_values(dynamic_segment.p_vaddr(LE))
            .take_while(|entry: &Dyn64<LE>| entry.d_tag(LE) != elf::DT_NULL)
            .collect();
        let find_table = |tag| Some(entries.iter().find(|entry| entry.d_tag(LE) == tag)?.d_val(LE));

        let start = find_table(elf::DT_SYMTAB)?;
        let end = TAGS_AFTER_SYMTAB
            .into_iter()
            .filter_map(find_table)
            .filter(|&end| end > start)
            .min()?;
        let symbol = self
            .iter_values::<Sym64<LE>>(start)
            .take((end - start) as usize / size_of::<Sym64<LE>>())
            .find(|symbol| self.base_address.wrapping_add(symbol.st_value(LE)) == kernel_object)?;
        let name_offset = find_table(elf::DT_STRTAB)?.wrapping_add(symbol.st_name(LE).into());
        let name: Vec<u8> = self.iter_values(name_offset).take_while(|&byte| byte != 0).collect();
        Some(String::from_utf8_lossy(name.trim_suffix(b".kd")).into_owned())
    }

    fn iter_values<T: Pod>(&self, offset: u64) -> impl Iterator<Item = T> {
        self.memory.iter_values(self.base_address.wrapping_add(offset))
    }
}
