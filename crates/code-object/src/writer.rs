//! Writes code objects that have symbols, descriptors and metadata, and no instructions.
//!
//! Only the simulator loads them. ROCr cannot, because they have no code and no dynamic segment.

use std::collections::BTreeMap;

use aqlhook_abi::aql::KernelDescriptor;
use object::write::elf::{
    Encoder, FileHeader, FileHeaderLayout, ProgramHeader, SectionHeader, Sym,
};
use object::{LittleEndian as LE, U32, elf};
use rmp::encode::{ByteBuf, write_array_len, write_map_len, write_str};
use serde::Serialize;
use zerocopy::{FromZeros, transmute};

use crate::elf::{ABI_VERSION_OFFSET, NT_AMDGPU_METADATA};

const ELFOSABI_AMDGPU_HSA: elf::OsAbi = elf::OsAbi(64);
/// gfx90a with any setting of xnack and sramecc. The reader takes the target from the metadata.
const GFX90A_FLAGS: elf::FileFlags = elf::FileFlags(0x53f);
/// The size of the file header and one program header, aligned for a kernel descriptor.
const FIRST_SECTION_OFFSET: usize = 128;
const DESCRIPTOR_SECTION_INDEX: u32 = 1;
const STRING_SECTION_INDEX: u32 = 3;

/// One argument of a kernel that a test defines.
#[derive(Clone, Debug, Serialize)]
pub struct Parameter {
    #[serde(rename = ".name")]
    name: String,
    #[serde(rename = ".type_name")]
    type_name: &'static str,
    #[serde(rename = ".value_kind")]
    value_kind: &'static str,
    #[serde(rename = ".address_space", skip_serializing_if = "Option::is_none")]
    address_space: Option<&'static str>,
    #[serde(rename = ".offset")]
    offset: usize,
    #[serde(rename = ".size")]
    size: usize,
    #[serde(skip)]
    alignment: usize,
}

impl Parameter {
    /// A number or a struct, passed by value.
    pub fn value<T: bytemuck::NoUninit>(name: &str) -> Self {
        let type_name = match std::any::type_name::<T>() {
            "f32" => "float",
            "f64" => "double",
            "i8" => "char",
            "i16" => "short",
            "i32" => "int",
            "i64" | "isize" => "long",
            "u8" => "uchar",
            "u16" => "ushort",
            "u32" => "uint",
            "u64" | "usize" => "ulong",
            other => other,
        };
        Self {
            name: name.into(),
            type_name,
            value_kind: "by_value",
            address_space: None,
            offset: 0,
            size: size_of::<T>(),
            alignment: align_of::<T>(),
        }
    }

    /// A pointer to global memory. Its value is a `u64`, such as the result of `Gpu::allocate`.
    pub fn pointer(name: &str) -> Self {
        Self {
            type_name: "void*",
            value_kind: "global_buffer",
            address_space: Some("global"),
            ..Self::value::<u64>(name)
        }
    }
}

/// A kernel's name, descriptor and metadata, without its instructions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KernelImage {
    /// The symbol's name without `.kd`.
    pub name: String,
    /// The bytes of its [`KernelDescriptor`].
    pub descriptor: [u8; 64],
    /// The kernel's entry of `amdhsa.kernels` in MessagePack, as `Kernel::metadata_bytes` returns
    /// it.
    pub metadata: Vec<u8>,
}

#[derive(Serialize)]
struct SerializedKernelMetadata {
    #[serde(rename = ".symbol")]
    symbol: String,
    #[serde(rename = ".args")]
    arguments: Vec<Parameter>,
    #[serde(flatten)]
    integer_fields: BTreeMap<&'static str, usize>,
}

/// Builds a version 5 code object for gfx90a from `kernels`, for `Gpu::load_code_object`. Each
/// kernel is a name, which may be mangled, and its parameters.
pub fn code_object<'a>(
    kernels: impl IntoIterator<Item = (impl AsRef<str>, &'a [Parameter])>,
) -> Vec<u8> {
    let images = Vec::from_iter(kernels.into_iter().map(|(name, parameters)| {
        let (record, kernarg_size) = build_kernel_metadata(name.as_ref(), parameters);
        KernelImage {
            name: name.as_ref().into(),
            descriptor: transmute!(KernelDescriptor { kernarg_size, ..FromZeros::new_zeroed() }),
            metadata: rmp_serde::to_vec_named(&record).expect("writing to a `Vec` cannot fail"),
        }
    }));
    code_object_of("amdgcn-amd-amdhsa--gfx90a", 5, &images)
}

/// Like [`code_object`], for any `target` and `version`, with `kernels` copied from other code
/// objects. `CodeObject::kernels` yields them in the same order.
pub fn code_object_of<'a>(
    target: &str,
    version: u32,
    kernels: impl IntoIterator<Item = &'a KernelImage>,
) -> Vec<u8> {
    let encoder = create_encoder();
    let (mut descriptors, mut symbols, mut names) = (Vec::new(), Vec::new(), vec![0]);
    let mut records = Vec::new();
    encoder.null_symbol(&mut symbols);
    for kernel in kernels {
        let symbol = Sym {
            section: Some(DESCRIPTOR_SECTION_INDEX),
            st_name: names.len() as u32,
            st_info: elf::SymbolInfo::new(elf::STB_GLOBAL, elf::STT_OBJECT),
            st_other: Default::default(),
            st_shndx: Default::default(),
            st_value: (FIRST_SECTION_OFFSET + descriptors.len()) as u64,
            st_size: size_of::<KernelDescriptor>() as u64,
        };
        encoder.symbol(&mut symbols, &symbol);
        names.extend(kernel.name.replace('\0', " ").bytes().chain(*b".kd\0"));
        descriptors.extend(kernel.descriptor);
        if !kernel.metadata.is_empty() {
            records.push(&kernel.metadata[..]);
        }
    }
    let header = |sh_type| SectionHeader {
        sh_type,
        sh_flags: elf::SHF_ALLOC,
        sh_addralign: 4,
        ..SectionHeader::default()
    };
    let symbol_table_header = SectionHeader {
        sh_link: STRING_SECTION_INDEX,
        // The index of the first global symbol.
        sh_info: 1,
        sh_entsize: encoder.sym_size(),
        ..header(elf::SHT_DYNSYM)
    };
    let sections = [
        (header(elf::SHT_PROGBITS), descriptors),
        (symbol_table_header, symbols),
        (header(elf::SHT_STRTAB), names),
        (header(elf::SHT_NOTE), build_metadata_note(target, &records)),
    ];
    build_elf_file(version, sections)
}

/// Returns the kernel's metadata record and its kernarg size.
fn build_kernel_metadata(name: &str, parameters: &[Parameter]) -> (SerializedKernelMetadata, u32) {
    let (mut arguments, mut size, mut alignment) = (parameters.to_vec(), 0usize, 4);
    for argument in &mut arguments {
        argument.offset = size.next_multiple_of(argument.alignment);
        size = argument.offset + argument.size;
        alignment = argument.alignment.max(alignment);
    }
    let integer_fields = BTreeMap::from([
        (".kernarg_segment_size", size),
        (".kernarg_segment_align", alignment),
        (".max_flat_workgroup_size", 1024),
        (".wavefront_size", 64),
    ]);
    (
        SerializedKernelMetadata { symbol: format!("{name}.kd"), arguments, integer_fields },
        size as u32,
    )
}

fn create_encoder() -> Encoder<LE> {
    Encoder::new(LE, true, elf::EM_AMDGPU)
}

/// Each of `records` is one encoded entry of `amdhsa.kernels`.
fn build_metadata_note(target: &str, records: &[&[u8]]) -> Vec<u8> {
    const OWNER: &[u8] = b"AMDGPU\0";
    let mut prefix = ByteBuf::new();
    let Ok(_) = write_map_len(&mut prefix, 2);
    for text in ["amdhsa.target", target, "amdhsa.kernels"] {
        let Ok(()) = write_str(&mut prefix, text);
    }
    let Ok(_) = write_array_len(&mut prefix, records.len() as u32);
    let document = [prefix.into_vec(), records.concat()].concat();
    let header = elf::NoteHeader64 {
        n_namesz: U32::new(LE, OWNER.len() as u32),
        n_descsz: U32::new(LE, document.len() as u32),
        n_type: U32::new(LE, NT_AMDGPU_METADATA),
    };
    let mut note = Vec::new();
    for part in [object::bytes_of(&header), OWNER, &document] {
        note.extend(part);
        note.resize(note.len().next_multiple_of(4), 0);
    }
    note
}

/// Writes a shared object with one read-only segment, in which each address equals the file offset.
/// The sections have no names.
fn build_elf_file(version: u32, mut sections: [(SectionHeader, Vec<u8>); 4]) -> Vec<u8> {
    let encoder = create_encoder();
    let mut file = vec![0; FIRST_SECTION_OFFSET];
    for (header, contents) in &mut sections {
        header.sh_offset = file.len() as u64;
        header.sh_addr = header.sh_offset;
        header.sh_size = contents.len() as u64;
        file.append(contents);
        file.resize(file.len().next_multiple_of(8), 0);
    }
    let segment_size = file.len() as u64;
    let layout = FileHeaderLayout {
        e_phoff: encoder.file_header_size(),
        segment_num: 1,
        e_shoff: segment_size,
        section_num: 1 + sections.len() as u32,
        shstrtab_index: STRING_SECTION_INDEX,
    };
    encoder.null_section_header(&mut file, &layout);
    for (header, _) in &sections {
        encoder.section_header(&mut file, header);
    }

    let file_header = FileHeader {
        os_abi: ELFOSABI_AMDGPU_HSA,
        abi_version: version.saturating_sub(ABI_VERSION_OFFSET) as u8,
        e_type: elf::ET_DYN,
        e_machine: elf::EM_AMDGPU,
        e_entry: 0,
        e_flags: GFX90A_FLAGS,
    };
    let segment = ProgramHeader {
        p_type: elf::PT_LOAD,
        p_flags: elf::PF_R,
        p_offset: 0,
        p_vaddr: 0,
        p_paddr: 0,
        p_filesz: segment_size,
        p_memsz: segment_size,
        p_align: 4096,
    };
    let mut headers = Vec::new();
    encoder.file_header(&mut headers, &file_header, &layout).expect("`e_phnum` cannot overflow");
    encoder.program_header(&mut headers, &segment);
    file[..headers.len()].copy_from_slice(&headers);
    file
}
