//! The MessagePack metadata of code object versions 3 to 6.

use std::collections::HashMap;
use std::ffi::CString;
use std::ops::Range;

use aqlhook_abi::plugin::{self as abi, RawArgument, RawKernelMetadata};
use aqlhook_abi::text::to_c_string;
use rmp::Marker;
use rmp::decode::{read_array_len, read_map_len};
use serde::Deserialize;

use crate::elf;

/// Compilers nest metadata five levels deep. The limit prevents a stack overflow on a corrupt note.
const MAX_NESTING_DEPTH: usize = 16;

/// The file range of each kernel's record, so that records are parsed on demand.
#[derive(Default)]
pub struct MetadataIndex {
    /// The value of `amdhsa.target`, or empty.
    pub target: CString,
    /// By mangled name.
    records: HashMap<Box<str>, Range<usize>>,
}

impl MetadataIndex {
    /// Indexes the metadata notes of `file`. The other methods must be passed the same `file`.
    pub fn new(file: &[u8]) -> Self {
        let mut index = Self::default();
        for note in elf::iter_metadata_notes(file) {
            // If the note is corrupt, keep the records that precede the error.
            let _ = index.add_note(file, note);
        }
        index
    }

    fn add_note(&mut self, file: &[u8], mut rest: &[u8]) -> Option<()> {
        #[derive(Deserialize)]
        struct SymbolField<'a> {
            #[serde(rename = ".symbol")]
            symbol: &'a str,
        }

        for _ in 0..read_map_len(&mut rest).ok()? {
            match parse_value(take_next_value(&mut rest)?)? {
                "amdhsa.target" => {
                    self.target = to_c_string(parse_value(take_next_value(&mut rest)?)?)
                }
                "amdhsa.kernels" => {
                    for _ in 0..read_array_len(&mut rest).ok()? {
                        let record = take_next_value(&mut rest)?;
                        let name = parse_value(record)
                            .and_then(|SymbolField { symbol }| symbol.strip_suffix(".kd"));
                        if let Some(name) = name {
                            self.records.insert(name.into(), elf::get_subslice_range(file, record));
                        }
                    }
                }
                _ => _ = take_next_value(&mut rest)?,
            }
        }
        Some(())
    }

    /// Returns the kernel's entry of `amdhsa.kernels`, in MessagePack.
    pub fn find_record<'a>(&self, file: &'a [u8], mangled_name: &str) -> Option<&'a [u8]> {
        file.get(self.records.get(mangled_name)?.clone())
    }

    /// Returns the kernel's `.kernarg_segment_size`, or 0 if that is missing.
    pub fn read_kernarg_size(&self, file: &[u8], mangled_name: &str) -> u32 {
        self.find_record(file, mangled_name)
            .and_then(parse_value::<KernelMetadataRecord>)
            .map_or(0, |record| record.kernarg_size)
    }

    /// Returns `None` unless the record is valid and its arguments lie within `kernarg_size`.
    /// `types` has one type name for each explicit argument, and supplies those that the record
    /// omits.
    pub fn parse_kernel_metadata(
        &self,
        file: &[u8],
        mangled_name: &str,
        kernarg_size: u32,
        types: &[&str],
    ) -> Option<OwnedKernelMetadata> {
        let mut record: KernelMetadataRecord = parse_value(self.find_record(file, mangled_name)?)?;
        let is_explicit =
            |argument: &&mut ArgumentMetadataRecord| argument.parse_kind() != abi::ARGUMENT_HIDDEN;
        let explicit = Vec::from_iter(record.arguments.iter_mut().filter(is_explicit));
        if explicit.len() == types.len() {
            for (argument, type_name) in explicit.into_iter().zip(types) {
                if argument.type_name.is_empty() {
                    argument.type_name = type_name;
                }
            }
        }
        let is_in_bounds = |argument: &ArgumentMetadataRecord| {
            argument.offset.checked_add(argument.size).is_some_and(|end| end <= kernarg_size)
        };
        record.arguments.iter().all(is_in_bounds).then(|| OwnedKernelMetadata::new(&record))
    }
}

/// Splits one complete value off the front of `rest`. `rmp::decode::MessageLen` is not used,
/// because it panics on some markers.
fn take_next_value<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (mut cursor, mut remaining_values) = (*rest, 1usize);
    while remaining_values > 0 {
        let marker = Marker::from_u8(*cursor.split_off_first()?);
        let mut read_length = |width: usize| {
            let digits = cursor.split_off(..width)?.iter();
            Some(digits.fold(0, |length, &byte| length << 8 | usize::from(byte)))
        };
        let (bytes, children) = match marker {
            Marker::FixPos(_) | Marker::FixNeg(_) | Marker::Null | Marker::True | Marker::False => {
                (0, 0)
            }
            Marker::U8 | Marker::I8 => (1, 0),
            Marker::U16 | Marker::I16 => (2, 0),
            Marker::U32 | Marker::I32 | Marker::F32 => (4, 0),
            Marker::U64 | Marker::I64 | Marker::F64 => (8, 0),
            Marker::FixStr(bytes) => (bytes.into(), 0),
            Marker::Str8 | Marker::Bin8 => (read_length(1)?, 0),
            Marker::Str16 | Marker::Bin16 => (read_length(2)?, 0),
            Marker::Str32 | Marker::Bin32 => (read_length(4)?, 0),
            Marker::FixArray(count) => (0, count.into()),
            Marker::Array16 => (0, read_length(2)?),
            Marker::Array32 => (0, read_length(4)?),
            Marker::FixMap(count) => (0, 2 * usize::from(count)),
            Marker::Map16 => (0, 2 * read_length(2)?),
            Marker::Map32 => (0, 2 * read_length(4)?),
            _ => return None,
        };
        cursor = cursor.get(bytes..)?;
        remaining_values = (remaining_values - 1).checked_add(children)?;
    }
    rest.split_off(..rest.len() - cursor.len())
}

fn parse_value<'a, T: Deserialize<'a>>(value: &'a [u8]) -> Option<T> {
    let mut parser = rmp_serde::Deserializer::from_read_ref(value);
    parser.set_max_depth(MAX_NESTING_DEPTH);
    T::deserialize(&mut parser).ok()
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct KernelMetadataRecord<'a> {
    #[serde(rename = ".args", borrow)]
    arguments: Vec<ArgumentMetadataRecord<'a>>,
    #[serde(rename = ".kernarg_segment_size")]
    kernarg_size: u32,
    #[serde(rename = ".kernarg_segment_align")]
    kernarg_alignment: u32,
    #[serde(rename = ".max_flat_workgroup_size")]
    max_workgroup_size: u32,
    #[serde(rename = ".reqd_workgroup_size")]
    required_workgroup_size: [u32; 3],
    #[serde(rename = ".wavefront_size")]
    wavefront_size: u32,
    #[serde(rename = ".sgpr_count")]
    sgpr_count: u32,
    #[serde(rename = ".vgpr_count")]
    vgpr_count: u32,
    #[serde(rename = ".agpr_count")]
    agpr_count: u32,
    #[serde(rename = ".sgpr_spill_count")]
    sgpr_spill_count: u32,
    #[serde(rename = ".vgpr_spill_count")]
    vgpr_spill_count: u32,
}

#[derive(Deserialize)]
struct ArgumentMetadataRecord<'a> {
    #[serde(rename = ".name", default)]
    name: &'a str,
    #[serde(rename = ".type_name", default)]
    type_name: &'a str,
    #[serde(rename = ".value_kind")]
    value_kind: &'a str,
    #[serde(rename = ".offset")]
    offset: u32,
    #[serde(rename = ".size")]
    size: u32,
    #[serde(rename = ".address_space", default)]
    address_space: &'a str,
    #[serde(rename = ".access", default)]
    access: &'a str,
    #[serde(rename = ".actual_access", default)]
    actual_access: &'a str,
    #[serde(rename = ".is_const", default)]
    is_const: bool,
}

impl ArgumentMetadataRecord<'_> {
    fn parse_kind(&self) -> u32 {
        match self.value_kind {
            "by_value" => abi::ARGUMENT_BY_VALUE,
            "global_buffer" => abi::ARGUMENT_GLOBAL_BUFFER,
            "dynamic_shared_pointer" => abi::ARGUMENT_DYNAMIC_SHARED_POINTER,
            "sampler" => abi::ARGUMENT_SAMPLER,
            "image" => abi::ARGUMENT_IMAGE,
            "pipe" => abi::ARGUMENT_PIPE,
            "queue" => abi::ARGUMENT_QUEUE,
            kind if kind.starts_with("hidden_") => abi::ARGUMENT_HIDDEN,
            _ => abi::ARGUMENT_OTHER,
        }
    }

    fn parse_address_space(&self) -> u32 {
        match self.address_space {
            "private" => abi::ADDRESS_SPACE_PRIVATE,
            "global" => abi::ADDRESS_SPACE_GLOBAL,
            "constant" => abi::ADDRESS_SPACE_CONSTANT,
            "local" => abi::ADDRESS_SPACE_LOCAL,
            "generic" => abi::ADDRESS_SPACE_GENERIC,
            "region" => abi::ADDRESS_SPACE_REGION,
            _ => abi::ADDRESS_SPACE_NONE,
        }
    }
}

/// One kernel's metadata in its C form, with the allocations that it points to.
pub struct OwnedKernelMetadata {
    /// Valid until this struct is dropped.
    pub raw: RawKernelMetadata,
    _arguments: Vec<RawArgument>,
    _strings: Vec<CString>,
}

impl OwnedKernelMetadata {
    fn new(record: &KernelMetadataRecord) -> Self {
        let mut strings = Vec::new();
        let mut store_string = |text| strings.push_mut(to_c_string(text)).as_ptr();
        let arguments = Vec::from_iter(record.arguments.iter().map(|argument| RawArgument {
            name: store_string(argument.name),
            type_name: store_string(argument.type_name),
            value_kind: store_string(argument.value_kind),
            offset: argument.offset,
            length: argument.size,
            kind: argument.parse_kind(),
            address_space: argument.parse_address_space(),
            is_read_only: argument.is_const
                || [argument.access, argument.actual_access].contains(&"read_only"),
        }));
        let raw = RawKernelMetadata {
            size: size_of::<RawKernelMetadata>(),
            arguments: arguments.as_ptr(),
            argument_count: arguments.len(),
            kernarg_alignment: record.kernarg_alignment,
            max_workgroup_size: record.max_workgroup_size,
            required_workgroup_size: record.required_workgroup_size,
            wavefront_size: record.wavefront_size,
            sgpr_count: record.sgpr_count,
            vgpr_count: record.vgpr_count,
            agpr_count: record.agpr_count,
            sgpr_spill_count: record.sgpr_spill_count,
            vgpr_spill_count: record.vgpr_spill_count,
        };
        Self { raw, _arguments: arguments, _strings: strings }
    }
}
