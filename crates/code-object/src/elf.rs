//! Reads a code object's ELF file. Every function accepts arbitrarily corrupt input.

use std::borrow::Cow;
use std::ops::Range;

use aqlhook_abi::aql::KernelDescriptor;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, SectionTable, Sym};
use zerocopy::FromBytes;

pub(crate) const NT_AMDGPU_METADATA: elf::NoteType = elf::NoteType(32);
/// The code object version minus `EI_ABIVERSION`.
pub(crate) const ABI_VERSION_OFFSET: u32 = 2;

/// The `.kd` symbol of a kernel. Ranges and offsets are in the file.
pub struct KernelSymbol {
    /// The address of the kernel descriptor in the ELF file.
    pub address: u64,
    /// Without `.kd`.
    name_range: Range<usize>,
    descriptor_offset: usize,
}

impl KernelSymbol {
    /// Returns the mangled name, without `.kd`.
    pub fn read_name<'a>(&self, file: &'a [u8]) -> Option<Cow<'a, str>> {
        file.get(self.name_range.clone()).map(String::from_utf8_lossy)
    }

    /// Returns a copy of the kernel descriptor.
    pub fn read_descriptor(&self, file: &[u8]) -> Option<KernelDescriptor> {
        Some(KernelDescriptor::read_from_prefix(file.get(self.descriptor_offset..)?).ok()?.0)
    }
}

fn parse_header(file: &[u8]) -> Option<&FileHeader64<LE>> {
    FileHeader64::parse(file).ok().filter(|header| header.e_machine(LE) == elf::EM_AMDGPU)
}

fn parse_sections(file: &[u8]) -> SectionTable<'_, FileHeader64<LE>> {
    parse_header(file).and_then(|header| header.sections(LE, file).ok()).unwrap_or_default()
}

/// Returns the range of `part` in `file`. `part` must be a subslice of `file`.
pub fn get_subslice_range(file: &[u8], part: &[u8]) -> Range<usize> {
    let start = part.as_ptr().addr() - file.as_ptr().addr();
    start..start + part.len()
}

/// Returns the code object version, such as 5, or `None` if `file` is not an AMDGPU ELF file.
pub fn read_code_object_version(file: &[u8]) -> Option<u32> {
    Some(u32::from(parse_header(file)?.e_ident.abi_version) + ABI_VERSION_OFFSET)
}

fn iter_load_segments(file: &[u8]) -> impl Iterator<Item = &ProgramHeader64<LE>> {
    let segments = parse_header(file).and_then(|header| header.program_headers(LE, file).ok());
    segments.into_iter().flatten().filter(|segment| segment.p_type(LE) == elf::PT_LOAD)
}

/// Returns the range of ELF addresses that the loadable segments cover.
pub fn get_image_address_range(file: &[u8]) -> Range<u64> {
    let end =
        |segment: &ProgramHeader64<LE>| segment.p_vaddr(LE).saturating_add(segment.p_memsz(LE));
    let start = iter_load_segments(file).next().map_or(0, |first| first.p_vaddr(LE));
    start..iter_load_segments(file).map(end).max().unwrap_or(0)
}

/// Whether `image` starts with the file's first segment, which has its symbols and metadata.
pub fn is_image_of(image: &[u8], file: &[u8]) -> bool {
    let first = iter_load_segments(file).next().and_then(|segment| segment.data(LE, file).ok());
    first.is_some_and(|first| !first.is_empty() && image.starts_with(first))
}

/// Returns the kernel symbols, sorted by address.
pub fn read_kernel_symbols(file: &[u8]) -> Vec<KernelSymbol> {
    let sections = parse_sections(file);
    let mut symbols = Vec::new();
    // A stripped file has only `.dynsym`, and a hidden kernel is only in `.symtab`.
    for section_type in [elf::SHT_DYNSYM, elf::SHT_SYMTAB] {
        let Ok(table) = sections.symbols(LE, file, section_type) else { continue };
        symbols.extend(table.enumerate().filter_map(|(index, symbol)| {
            if symbol.st_type() != elf::STT_OBJECT {
                return None;
            }
            let name = table.symbol_name(LE, symbol).ok()?.strip_suffix(b".kd")?;
            let section = sections.section(table.symbol_section(LE, symbol, index).ok()??).ok()?;
            let address = symbol.st_value(LE);
            let offset = usize::try_from(address.checked_sub(section.sh_addr(LE))?).ok()?;
            let from_descriptor = section.data(LE, file).ok()?.get(offset..)?;
            let descriptor =
                get_subslice_range(file, from_descriptor.get(..size_of::<KernelDescriptor>())?);
            Some(KernelSymbol {
                address,
                name_range: get_subslice_range(file, name),
                descriptor_offset: descriptor.start,
            })
        }));
    }
    symbols.sort_by_key(|symbol| symbol.address);
    symbols.dedup_by_key(|symbol| symbol.address);
    symbols.shrink_to_fit();
    symbols
}

/// A variable that a code object defines.
pub struct VariableSymbol {
    /// The address of the variable in the ELF file.
    pub address: u64,
    /// Whether the variable is in a writable section, or is global so that the host can write it.
    pub is_mutable: bool,
}

/// Yields each variable's name and symbol, with `None` for an `extern` variable. A name that is in
/// both symbol tables is yielded twice.
pub fn iter_variables(file: &[u8]) -> impl Iterator<Item = (String, Option<VariableSymbol>)> {
    let sections = parse_sections(file);
    let table = move |section_type| sections.symbols(LE, file, section_type).ok();
    [elf::SHT_DYNSYM, elf::SHT_SYMTAB].into_iter().filter_map(table).flat_map(move |table| {
        table.enumerate().filter_map(move |(index, symbol)| {
            let name = table.symbol_name(LE, symbol).ok()?;
            let is_global = symbol.st_bind() == elf::STB_GLOBAL;
            let variable = match table.symbol_section(LE, symbol, index).ok()? {
                None if is_global && symbol.is_undefined(LE) => None,
                Some(section) if symbol.st_type() == elf::STT_OBJECT && !name.ends_with(b".kd") => {
                    let flags = sections.section(section).ok()?.sh_flags(LE);
                    let is_mutable = is_global || flags.contains(elf::SHF_WRITE);
                    Some(VariableSymbol { address: symbol.st_value(LE), is_mutable })
                }
                _ => return None,
            };
            Some((String::from_utf8_lossy(name).into(), variable))
        })
    })
}

/// Yields the MessagePack metadata documents: one for each object file that was linked in.
pub fn iter_metadata_notes(file: &[u8]) -> impl Iterator<Item = &[u8]> {
    parse_sections(file)
        .iter()
        .filter_map(move |section| section.notes(LE, file).ok()?)
        .flat_map(|notes| notes.map_while(Result::ok))
        .filter(|note| note.name() == b"AMDGPU" && note.n_type(LE) == NT_AMDGPU_METADATA)
        .map(|note| note.desc())
}
