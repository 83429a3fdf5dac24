//! One kernel, with its C representation. Its code object owns it, and the two share one reference
//! count.

use std::ffi::{CStr, CString, c_char};
use std::ops::Range;
use std::sync::OnceLock;
use std::{fmt, ptr};

use aqlhook_abi::KernelRef;
use aqlhook_abi::text::{escape_unprintable, to_c_string};
use aqlhook_code_object::metadata::OwnedKernelMetadata;
use aqlhook_code_object::names::{demangle, parse_parameter_types};

use super::extension_slot::ExtensionSlot;
use super::{CodeObject, code_object};
use crate::abi::{KernelTable, RawArgument, RawKernel, RawKernelMetadata};
use crate::aql::KernelDescriptor;

#[repr(C)]
pub struct Kernel {
    raw: RawKernel,
    pub(crate) descriptor: KernelDescriptor,
    /// The clones and launch plans that `swap` has cached for this kernel.
    pub(crate) extension: ExtensionSlot,
    _names: [CString; 2],
    metadata: OnceLock<Option<OwnedKernelMetadata>>,
    printable_name: OnceLock<CString>,
}

impl Kernel {
    pub fn new(
        code_object: &CodeObject,
        id: u64,
        object: u64,
        mangled_name: &str,
        descriptor: KernelDescriptor,
    ) -> Box<Self> {
        let name = to_c_string(demangle(mangled_name).as_deref().unwrap_or(mangled_name));
        // 0 means that the size is not given, as in most kernels written in assembly.
        let takes_arguments = descriptor.kernel_code_properties.enable_sgpr_kernarg_segment_ptr();
        let kernarg_size = match descriptor.kernarg_size {
            0 if takes_arguments => {
                code_object.metadata().read_kernarg_size(code_object.bytes(), mangled_name)
            }
            size => size,
        };
        let mangled_name = to_c_string(mangled_name);
        let raw = RawKernel {
            id,
            object,
            code_object: code_object.as_raw(),
            kernarg_size,
            ..create_raw_kernel(&TABLE, &name, &mangled_name)
        };
        let mut kernel = Box::new(Self {
            raw,
            descriptor,
            extension: ExtensionSlot::default(),
            _names: [name, mangled_name],
            metadata: OnceLock::new(),
            printable_name: OnceLock::new(),
        });
        kernel.raw.descriptor = (&raw const kernel.descriptor).cast();
        kernel
    }

    pub fn as_raw(&self) -> *const RawKernel {
        ptr::from_ref(self).cast()
    }

    /// `None` for null, and for the unnamed kernel.
    ///
    /// # Safety
    /// `raw` is null, or a kernel that is valid for `'a`.
    #[inline]
    pub unsafe fn from_raw<'a>(raw: *const RawKernel) -> Option<&'a Self> {
        // SAFETY: `raw` is null or valid, and each `RawKernel` with a code object is the start of a
        // `Kernel`.
        unsafe { (!raw.as_ref()?.code_object.is_null()).then(|| &*raw.cast()) }
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.raw.id
    }

    pub(crate) fn kernel_object(&self) -> u64 {
        self.raw.object
    }

    pub(crate) fn kernarg_size(&self) -> usize {
        self.raw.kernarg_size as usize
    }

    /// The demangled and the mangled name.
    pub fn names(&self) -> [&str; 2] {
        // SAFETY: this is a valid kernel.
        unsafe { KernelRef::read_names(self.as_raw()) }
    }

    #[inline]
    pub(crate) fn code_object(&self) -> &CodeObject {
        // SAFETY: the code object owns this kernel, and so outlives it.
        unsafe { CodeObject::from_raw(self.raw.code_object) }
    }

    #[inline]
    pub fn is_unloaded(&self) -> bool {
        self.code_object().is_unloaded()
    }

    pub fn agent(&self) -> u64 {
        self.code_object().agent()
    }

    pub(crate) fn metadata(&self) -> Option<&RawKernelMetadata> {
        let parsed = self.metadata.get_or_init(|| {
            let ([name, mangled_name], code_object) = (self.names(), self.code_object());
            let types = parse_parameter_types(name).unwrap_or_default();
            code_object.metadata().parse_kernel_metadata(
                code_object.bytes(),
                mangled_name,
                self.raw.kernarg_size,
                &types,
            )
        });
        parsed.as_ref().map(|parsed| &parsed.raw)
    }

    pub(crate) fn collect_parameters(&self) -> Option<Vec<KernelParameter<'_>>> {
        let metadata = self.metadata()?;
        // SAFETY: the metadata owns that many arguments, and their texts.
        let parameter = |index| unsafe {
            let RawArgument { value_kind, kind, offset, length, .. } =
                *metadata.arguments.add(index);
            let value_kind = CStr::from_ptr(value_kind).to_str().unwrap_or_default();
            KernelParameter { value_kind, kind, range: offset as usize..(offset + length) as usize }
        };
        Some((0..metadata.argument_count).map(parameter).collect())
    }
}

/// How one argument is passed.
pub struct KernelParameter<'a> {
    pub value_kind: &'a str,
    pub kind: u32,
    pub range: Range<usize>,
}

impl KernelParameter<'_> {
    pub fn is_compatible_with(&self, other: &KernelParameter<'_>) -> bool {
        (self.value_kind, self.range.len()) == (other.value_kind, other.range.len())
    }
}

impl fmt::Display for KernelParameter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} bytes", self.value_kind, self.range.len())
    }
}

const fn create_raw_kernel(
    table: &'static KernelTable,
    name: &CStr,
    mangled_name: &CStr,
) -> RawKernel {
    RawKernel {
        size: size_of::<RawKernel>(),
        table,
        id: 0,
        name: name.as_ptr(),
        name_length: name.count_bytes(),
        mangled_name: mangled_name.as_ptr(),
        mangled_name_length: mangled_name.count_bytes(),
        object: 0,
        descriptor: ptr::null(),
        code_object: ptr::null(),
        kernarg_size: 0,
    }
}

static TABLE: KernelTable = KernelTable {
    size: size_of::<KernelTable>(),
    retain,
    release,
    metadata: get_metadata,
    printable_name: get_printable_name,
    metadata_bytes: get_metadata_bytes,
};

unsafe extern "C" fn retain(kernel: *const RawKernel) {
    // SAFETY: the caller has a valid kernel, and so a valid code object.
    unsafe { code_object::retain((*kernel).code_object) }
}

unsafe extern "C" fn release(kernel: *const RawKernel) {
    // SAFETY: as in `retain`, which the caller has called.
    unsafe { code_object::release((*kernel).code_object) }
}

unsafe extern "C" fn get_metadata(raw: *const RawKernel) -> *const RawKernelMetadata {
    // SAFETY: only the start of a `Kernel` has this table.
    unsafe { &*raw.cast::<Kernel>() }.metadata().map_or(ptr::null(), ptr::from_ref)
}

unsafe extern "C" fn get_printable_name(raw: *const RawKernel) -> *const c_char {
    // SAFETY: only the start of a `Kernel` has this table.
    let (kernel, [name, _]) = unsafe { (&*raw.cast::<Kernel>(), KernelRef::read_names(raw)) };
    kernel.printable_name.get_or_init(|| to_c_string(&escape_unprintable(name))).as_ptr()
}

unsafe extern "C" fn get_metadata_bytes(raw: *const RawKernel, size: *mut usize) -> *const u8 {
    // SAFETY: the caller has room for the size, and a valid kernel, whose code object is null or
    // valid.
    unsafe {
        let code_object =
            (*raw).code_object.as_ref().map(|_| CodeObject::from_raw((*raw).code_object));
        let name = KernelRef::read_names(raw)[1];
        let record = code_object
            .and_then(|code_object| code_object.metadata().find_record(code_object.bytes(), name));
        let record = record.unwrap_or_default();
        size.write(record.len());
        record.as_ptr()
    }
}

/// Why the unnamed kernel is never swapped.
pub const UNNAMED_REASON: &CStr = c"no readable code object contains the kernel";

/// The kernel of every address that no code object covers.
pub fn get_unnamed_kernel() -> *const RawKernel {
    extern "C" fn skip_reference_count(_: *const RawKernel) {}
    extern "C" fn get_null_metadata(_: *const RawKernel) -> *const RawKernelMetadata {
        ptr::null()
    }
    const NAME: &CStr = c"(unnamed)";
    extern "C" fn get_unnamed_kernel_name(_: *const RawKernel) -> *const c_char {
        NAME.as_ptr()
    }
    static TABLE: KernelTable = KernelTable {
        size: size_of::<KernelTable>(),
        retain: skip_reference_count,
        release: skip_reference_count,
        metadata: get_null_metadata,
        printable_name: get_unnamed_kernel_name,
        metadata_bytes: get_metadata_bytes,
    };
    const { &create_raw_kernel(&TABLE, NAME, c"") }
}
