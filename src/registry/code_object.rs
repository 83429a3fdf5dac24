//! One loaded code object, with its C representation.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char};
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use aqlhook_abi::text::to_c_string;
use aqlhook_code_object::names::demangle;
use aqlhook_code_object::uri::CodeObjectUri;
use aqlhook_code_object::{LoadInfo, SharedBytes, elf, metadata};

use super::extension_slot::ExtensionSlot;
use super::kernel::Kernel;
use super::variables::DeviceVariables;
use crate::abi::{CodeObjectTable, RawCodeObject, RawKernel};
use crate::sync::atomic::AtomicBool;

/// For code objects and kernels alike.
static NEXT_ID: AtomicU64 = AtomicU64::new(1);

/// A code object that is or was loaded. It is only ever in an `Arc`, whose count plugins share.
#[repr(C)]
pub struct CodeObject {
    raw: RawCodeObject,
    pub(crate) is_unloaded: AtomicBool,
    bytes: SharedBytes,
    _uri: (CString, CodeObjectUri),
    kernel_slots: OnceLock<Vec<KernelSlot>>,
    by_mangled_name: OnceLock<NameIndex>,
    by_demangled_name: OnceLock<NameIndex>,
    metadata: OnceLock<metadata::MetadataIndex>,
    variables: OnceLock<DeviceVariables>,
    /// The files of clones that `swap` has loaded for this code object.
    pub(crate) extension: ExtensionSlot,
    /// A plugin's own code object raises no events.
    pub(crate) is_plugin_owned: bool,
}

type NameIndex = HashMap<String, usize>;

struct KernelSlot {
    id: u64,
    symbol: elf::KernelSymbol,
    kernel: OnceLock<Option<Box<Kernel>>>,
}

// SAFETY: its pointers, and those of its kernels, are to immutable data that it owns.
unsafe impl Send for CodeObject {}
// SAFETY: as for `Send`.
unsafe impl Sync for CodeObject {}

impl CodeObject {
    /// Reads no more than the ELF header. Bytes that are no code object give one with no kernels.
    pub fn new(bytes: SharedBytes, load: LoadInfo) -> Arc<Self> {
        Self::with_ownership(bytes, load, false)
    }

    pub fn new_plugin_owned(bytes: SharedBytes, load: LoadInfo) -> Arc<Self> {
        Self::with_ownership(bytes, load, true)
    }

    fn with_ownership(bytes: SharedBytes, load: LoadInfo, is_plugin_owned: bool) -> Arc<Self> {
        let (uri_text, uri) =
            (to_c_string(&load.uri), CodeObjectUri::parse(&load.uri).unwrap_or_default());
        Arc::new(Self {
            raw: RawCodeObject {
                size: size_of::<RawCodeObject>(),
                table: &CODE_OBJECT_TABLE,
                id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
                agent: load.agent,
                executable: load.executable,
                load_base: load.address_range.start,
                load_size: load.address_range.end.saturating_sub(load.address_range.start),
                load_delta: load.load_delta,
                uri: uri_text.as_ptr(),
                uri_path: uri.path.as_deref().map_or(ptr::null(), CStr::as_ptr),
                uri_offset: uri.offset,
                uri_size: uri.size,
                uri_process: uri.process_id,
                version: elf::read_code_object_version((*bytes).as_ref()).unwrap_or(0),
            },
            is_unloaded: AtomicBool::new(false),
            bytes,
            _uri: (uri_text, uri),
            kernel_slots: OnceLock::new(),
            by_mangled_name: OnceLock::new(),
            by_demangled_name: OnceLock::new(),
            metadata: OnceLock::new(),
            variables: OnceLock::new(),
            extension: ExtensionSlot::default(),
            is_plugin_owned,
        })
    }

    /// The C representation.
    pub fn as_raw(&self) -> *const RawCodeObject {
        ptr::from_ref(self).cast()
    }

    /// # Safety
    /// `raw` came from [`Self::as_raw`], and is valid for `'a`.
    pub(crate) unsafe fn from_raw<'a>(raw: *const RawCodeObject) -> &'a Self {
        // SAFETY: `as_raw` returned `raw`, so it points to the start of a live `CodeObject`.
        unsafe { &*raw.cast() }
    }

    pub(crate) fn id(&self) -> u64 {
        self.raw.id
    }

    pub(crate) fn executable(&self) -> u64 {
        self.raw.executable
    }

    pub(crate) fn agent(&self) -> u64 {
        self.raw.agent
    }

    #[inline]
    pub(crate) fn is_unloaded(&self) -> bool {
        self.is_unloaded.load(Ordering::Relaxed)
    }

    /// Where an address of the file is on the agent.
    pub(crate) fn to_loaded_address(&self, address: u64) -> u64 {
        address.wrapping_add_signed(self.raw.load_delta)
    }

    pub(crate) fn shared_bytes(&self) -> SharedBytes {
        Arc::clone(&self.bytes)
    }

    pub(crate) fn isa(&self) -> &str {
        aqlhook_abi::text::parse_processor_name(self.metadata().target.to_str().unwrap_or_default())
    }

    pub(crate) fn variables(&self) -> &DeviceVariables {
        self.variables.get_or_init(|| DeviceVariables::new(self.bytes()))
    }

    pub(crate) fn address_range(&self) -> Range<u64> {
        self.raw.load_base..self.raw.load_base + self.raw.load_size
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        (*self.bytes).as_ref()
    }

    pub(crate) fn metadata(&self) -> &metadata::MetadataIndex {
        self.metadata.get_or_init(|| metadata::MetadataIndex::new(self.bytes()))
    }

    pub(crate) fn find_kernel_by_address(&self, kernel_object: u64) -> Option<&Kernel> {
        let address = kernel_object.wrapping_sub_signed(self.raw.load_delta);
        self.get_kernel(
            self.kernel_slots().binary_search_by_key(&address, |slot| slot.symbol.address).ok()?,
        )
    }

    fn kernel_slots(&self) -> &[KernelSlot] {
        self.kernel_slots.get_or_init(|| {
            let symbols = elf::read_kernel_symbols(self.bytes());
            let ids = NEXT_ID.fetch_add(symbols.len() as u64, Ordering::Relaxed)..;
            let slot = |(symbol, id)| KernelSlot { id, symbol, kernel: OnceLock::new() };
            symbols.into_iter().zip(ids).map(slot).collect()
        })
    }

    fn get_kernel(&self, index: usize) -> Option<&Kernel> {
        let KernelSlot { id, symbol, kernel } = self.kernel_slots().get(index)?;
        let create_kernel = || {
            let file = self.bytes();
            let object = self.to_loaded_address(symbol.address);
            Some(Kernel::new(
                self,
                *id,
                object,
                &symbol.read_name(file)?,
                symbol.read_descriptor(file)?,
            ))
        };
        kernel.get_or_init(create_kernel).as_deref()
    }

    pub(crate) fn find_kernel_by_name(&self, name: &str) -> Option<&Kernel> {
        let index_by = |key: fn(&str) -> Option<String>| {
            let file = self.bytes();
            let slots = self.kernel_slots().iter().enumerate();
            slots
                .filter_map(|(index, slot)| Some((key(&slot.symbol.read_name(file)?)?, index)))
                .collect()
        };
        let mangled = self.by_mangled_name.get_or_init(|| index_by(|name| Some(name.into())));
        let index = mangled.get(name).or_else(|| mangled.get(name.strip_suffix(".kd")?));
        // A demangled name lists its parameters, so a miss of any other need not demangle them all.
        let demangled = || self.by_demangled_name.get_or_init(|| index_by(demangle)).get(name);
        self.get_kernel(*index.or_else(|| name.contains('(').then(demangled)?)?)
    }
}

static CODE_OBJECT_TABLE: CodeObjectTable = CodeObjectTable {
    size: size_of::<CodeObjectTable>(),
    retain,
    release,
    bytes: get_bytes,
    target: get_target,
    kernel_count: get_kernel_count,
    kernel: get_kernel,
    find_kernel,
};

pub(crate) unsafe extern "C" fn retain(raw: *const RawCodeObject) {
    // SAFETY: only the start of a `CodeObject` has this table, and each is in an `Arc`.
    unsafe { Arc::increment_strong_count(raw.cast::<CodeObject>()) }
}

pub(crate) unsafe extern "C" fn release(raw: *const RawCodeObject) {
    // SAFETY: as in `retain`, which the caller has called.
    unsafe { Arc::decrement_strong_count(raw.cast::<CodeObject>()) }
}

unsafe extern "C" fn get_bytes(raw: *const RawCodeObject, size: *mut usize) -> *const u8 {
    // SAFETY: the caller has a valid code object, and room for the size.
    unsafe {
        let bytes = CodeObject::from_raw(raw).bytes();
        size.write(bytes.len());
        bytes.as_ptr()
    }
}

unsafe extern "C" fn get_target(raw: *const RawCodeObject) -> *const c_char {
    // SAFETY: the caller has a valid code object.
    unsafe { CodeObject::from_raw(raw) }.metadata().target.as_ptr()
}

unsafe extern "C" fn get_kernel_count(raw: *const RawCodeObject) -> usize {
    // SAFETY: the caller has a valid code object.
    unsafe { CodeObject::from_raw(raw) }.kernel_slots().len()
}

unsafe extern "C" fn get_kernel(raw: *const RawCodeObject, index: usize) -> *const RawKernel {
    // SAFETY: the caller has a valid code object.
    unsafe { CodeObject::from_raw(raw) }.get_kernel(index).map_or(ptr::null(), Kernel::as_raw)
}

unsafe extern "C" fn find_kernel(
    raw: *const RawCodeObject,
    name: *const c_char,
) -> *const RawKernel {
    // SAFETY: the caller has a valid code object, and a terminated name.
    let (object, name) = unsafe { (CodeObject::from_raw(raw), CStr::from_ptr(name)) };
    object.find_kernel_by_name(&name.to_string_lossy()).map_or(ptr::null(), Kernel::as_raw)
}
