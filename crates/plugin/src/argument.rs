//! A kernel's arguments, and their values in one dispatch.

use std::fmt;
use std::ops::{Deref, Range};

use bytemuck::AnyBitPattern;

use crate::abi::{self, RawArgument};
use crate::text::{borrow_c_string, write_escaped};

/// The number of bytes that `Display` prints of a struct that is passed by value.
const MAX_DISPLAYED_BYTES: usize = 64;

/// How an argument is passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ArgumentKind {
    /// A number or a struct, copied into the arguments.
    ByValue,
    /// A pointer to global memory.
    GlobalBuffer,
    /// An offset into the LDS that the launch adds.
    DynamicSharedPointer,
    /// A pointer to a sampler.
    Sampler,
    /// A pointer to an image.
    Image,
    /// A pointer to an OpenCL pipe.
    Pipe,
    /// A pointer to an OpenCL device queue.
    Queue,
    /// Added by the compiler and filled in by the runtime. [`Argument::value_kind`] identifies it.
    Hidden,
    /// A kind that is unknown to this version.
    Other,
}

/// The address space of a pointer argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AddressSpace {
    /// A work-item's scratch memory.
    Private,
    /// Global memory.
    Global,
    /// Global memory that the kernel only reads.
    Constant,
    /// A workgroup's LDS.
    Local,
    /// A flat address.
    Generic,
    /// GDS.
    Region,
}

/// One argument of a kernel.
#[repr(transparent)]
pub struct Argument(RawArgument);

// SAFETY: the argument and its strings are immutable.
unsafe impl Sync for Argument {}

impl Argument {
    /// The argument's name in the source, if the compiler recorded it.
    pub fn name(&self) -> Option<&str> {
        // SAFETY: the kernel's metadata owns both the argument and this C string.
        Some(unsafe { borrow_c_string(self.0.name) }).filter(|name| !name.is_empty())
    }

    /// The argument's type in the source, if that is known.
    pub fn type_name(&self) -> Option<&str> {
        // SAFETY: the kernel's metadata owns both the argument and this C string.
        Some(unsafe { borrow_c_string(self.0.type_name) }).filter(|name| !name.is_empty())
    }

    /// The `.value_kind` in the metadata, such as `by_value` or `hidden_block_count_x`.
    pub fn value_kind(&self) -> &str {
        // SAFETY: the kernel's metadata owns both the argument and this C string.
        unsafe { borrow_c_string(self.0.value_kind) }
    }

    /// How the argument is passed.
    pub fn kind(&self) -> ArgumentKind {
        match self.0.kind {
            abi::ARGUMENT_BY_VALUE => ArgumentKind::ByValue,
            abi::ARGUMENT_GLOBAL_BUFFER => ArgumentKind::GlobalBuffer,
            abi::ARGUMENT_DYNAMIC_SHARED_POINTER => ArgumentKind::DynamicSharedPointer,
            abi::ARGUMENT_SAMPLER => ArgumentKind::Sampler,
            abi::ARGUMENT_IMAGE => ArgumentKind::Image,
            abi::ARGUMENT_PIPE => ArgumentKind::Pipe,
            abi::ARGUMENT_QUEUE => ArgumentKind::Queue,
            abi::ARGUMENT_HIDDEN => ArgumentKind::Hidden,
            _ => ArgumentKind::Other,
        }
    }

    /// Whether the compiler added the argument.
    pub fn is_hidden(&self) -> bool {
        self.kind() == ArgumentKind::Hidden
    }

    /// The address space, if the argument is a pointer.
    pub fn address_space(&self) -> Option<AddressSpace> {
        Some(match self.0.address_space {
            abi::ADDRESS_SPACE_PRIVATE => AddressSpace::Private,
            abi::ADDRESS_SPACE_GLOBAL => AddressSpace::Global,
            abi::ADDRESS_SPACE_CONSTANT => AddressSpace::Constant,
            abi::ADDRESS_SPACE_LOCAL => AddressSpace::Local,
            abi::ADDRESS_SPACE_GENERIC => AddressSpace::Generic,
            abi::ADDRESS_SPACE_REGION => AddressSpace::Region,
            _ => return None,
        })
    }

    /// Whether the metadata marks the memory that the argument points to as read-only.
    pub fn is_read_only(&self) -> bool {
        self.0.is_read_only
    }

    /// The offset in bytes from `kernarg_address`.
    pub fn offset(&self) -> usize {
        self.0.offset as usize
    }

    /// The argument's size in bytes.
    pub fn size(&self) -> usize {
        self.0.length as usize
    }

    /// The argument's byte range in the kernargs.
    pub fn range(&self) -> Range<usize> {
        self.offset()..self.offset() + self.size()
    }

    /// The argument's value in `kernargs`, or `None` if `kernargs` is too short.
    pub fn read<'a>(&'a self, kernargs: &'a [u8]) -> Option<ArgumentValue<'a>> {
        Some(ArgumentValue { argument: self, bytes: kernargs.get(self.range())? })
    }
}

impl fmt::Debug for Argument {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Argument")
            .field("name", &self.name())
            .field("type_name", &self.type_name())
            .field("value_kind", &self.value_kind())
            .field("range", &self.range())
            .finish()
    }
}

/// An [`Argument`], to which it dereferences, with its value in one dispatch.
///
/// `Display` prints `name=value`, or only the value if there is no name. A number of a known type
/// is printed as that type, and any other value in hexadecimal.
#[derive(Clone, Copy, Debug)]
pub struct ArgumentValue<'a> {
    argument: &'a Argument,
    bytes: &'a [u8],
}

impl<'a> ArgumentValue<'a> {
    /// The value's bytes.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The value as a `T`, if the sizes match. Read a pointer as a `u64`.
    pub fn get<T: AnyBitPattern>(&self) -> Option<T> {
        bytemuck::try_pod_read_unaligned(self.bytes).ok()
    }

    fn read_unsigned(&self) -> Option<u64> {
        let fold = |value: u64, &byte: &u8| value << 8 | u64::from(byte);
        matches!(self.bytes.len(), 1 | 2 | 4 | 8).then(|| self.bytes.iter().rfold(0, fold))
    }

    fn write_number(&self, f: &mut fmt::Formatter<'_>, bits: u64) -> fmt::Result {
        let unused_bits = 64 - 8 * self.size();
        match (self.type_name().unwrap_or_default(), self.size()) {
            ("float", 4) => write!(f, "{:?}", f32::from_bits(bits as u32)),
            ("double", 8) => write!(f, "{:?}", f64::from_bits(bits)),
            ("bool", 1) => write!(f, "{}", bits != 0),
            ("char" | "signed char" | "short" | "int" | "long" | "long long", _) => {
                write!(f, "{}", (bits << unused_bits) as i64 >> unused_bits)
            }
            ("uchar" | "ushort" | "uint" | "ulong" | "size_t", _) => write!(f, "{bits}"),
            (name, _) if name.starts_with("unsigned ") && self.kind() == ArgumentKind::ByValue => {
                write!(f, "{bits}")
            }
            (_, size) if self.is_hidden() && size < 8 => write!(f, "{bits}"),
            _ => write!(f, "{bits:#x}"),
        }
    }
}

impl Deref for ArgumentValue<'_> {
    type Target = Argument;

    fn deref(&self) -> &Argument {
        self.argument
    }
}

impl fmt::Display for ArgumentValue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = self.name().or(self.is_hidden().then(|| self.value_kind())) {
            write!(f, "{}=", fmt::from_fn(|f| write_escaped(f, name)))?;
        }
        if let Some(bits) = self.read_unsigned() {
            return self.write_number(f, bits);
        }
        f.write_str("{")?;
        for (index, byte) in self.bytes.iter().take(MAX_DISPLAYED_BYTES).enumerate() {
            write!(f, "{}{byte:02x}", if index > 0 && index % 4 == 0 { " " } else { "" })?;
        }
        f.write_str(if self.size() > MAX_DISPLAYED_BYTES { " ...}" } else { "}" })
    }
}
