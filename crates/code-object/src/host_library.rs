//! Validates the ELF file of a shared library for the host, such as a plugin, before `dlopen`.

use std::fs::File;
use std::io;
use std::path::Path;

use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{LittleEndian, ReadCache, ReadRef};

/// Why a file must not be passed to `dlopen`.
#[derive(Debug, thiserror::Error)]
pub enum LibraryFileError {
    /// The file cannot be opened.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The path names a directory, a FIFO, a socket or a device.
    #[error("the path is not a regular file")]
    NotRegularFile,
    /// The file does not start with the ELF magic number.
    #[error("invalid ELF header; expected a shared library for x86-64")]
    InvalidHeader,
    /// The ELF class is not 64-bit, or `e_machine` is not `EM_X86_64`.
    #[error("the file is an ELF file for another architecture; expected x86-64")]
    WrongArchitecture,
    /// `e_type` is not `ET_DYN`.
    #[error("the file is an executable or an object file; expected a shared library")]
    NotSharedLibrary,
    /// The headers refer to data that the file does not contain.
    #[error("the file is truncated or corrupt: its {size} bytes do not contain its {part}")]
    Truncated {
        /// The size of the file in bytes.
        size: u64,
        /// The missing part, such as `segments`.
        part: &'static str,
    },
}

/// Rejects the files that `dlopen` mishandles. It blocks on a FIFO, raises `SIGBUS` on a truncated
/// library, and reports a library for another architecture as missing.
pub fn validate_file(path: &Path) -> Result<(), LibraryFileError> {
    let metadata = path.metadata()?;
    if !metadata.is_file() {
        return Err(LibraryFileError::NotRegularFile);
    }
    let (file, size, endian) = (&ReadCache::new(File::open(path)?), metadata.len(), LittleEndian);
    let truncated = |part| LibraryFileError::Truncated { size, part };
    if file.read_bytes_at(0, elf::ELFMAG.len() as u64) != Ok(&elf::ELFMAG) {
        return Err(LibraryFileError::InvalidHeader);
    }
    let header: &FileHeader64<_> = file.read_at(0).map_err(|()| truncated("ELF header"))?;
    if !header.is_class_64() || header.e_machine(endian) != elf::EM_X86_64 {
        return Err(LibraryFileError::WrongArchitecture);
    }
    // `dlopen` itself rejects a position-independent executable, which has this type too.
    if header.e_type(endian) != elf::ET_DYN {
        return Err(LibraryFileError::NotSharedLibrary);
    }
    let segments = header.program_headers(endian, file);
    for segment in segments.map_err(|_| truncated("program headers"))? {
        let (offset, length) = segment.file_range(endian);
        if segment.p_type(endian) == elf::PT_LOAD && offset.saturating_add(length) > size {
            return Err(truncated("segments"));
        }
    }
    // The section headers come last, so they are zero in a file that was preallocated and partly
    // written.
    let sections =
        header.section_headers(endian, file).map_err(|_| truncated("section headers"))?;
    if sections.last().is_some_and(|section| section.sh_type(endian) == elf::SHT_NULL) {
        return Err(truncated("section headers"));
    }
    Ok(())
}
